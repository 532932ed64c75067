"""The CUDA path, on one GPU or more. `make test-gpu` runs it, and with no GPU it fails."""

import os
import shlex
import subprocess

import pytest

from runner.launch.local import gpus
from tests.support.real_runs import INJECTOR, RUNNER, Finished, blocking

pytestmark = pytest.mark.gpu


def on_gpus(verb, out, *arguments):
    assert gpus.visible(), "This machine shows no GPU."
    ranks = f"procs_per_node={min(2, len(gpus.visible()))}"
    command = [
        *RUNNER,
        verb,
        "device=cuda",
        ranks,
        *shlex.split(os.environ.get("GPU_TEST_ARGS", "")),
        *arguments,
        f"out={out}",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    return Finished(done.returncode, done.stdout, done.stderr, out)


def test_doctor_passes_and_names_nccls_transport(tmp_path):
    done = on_gpus("doctor", tmp_path / "run")
    assert done.status == 0, done.stdout + done.stderr
    assert "NCCL chose" in done.stdout, done.stdout + done.stderr


def test_each_precision_matches_its_reference_and_is_timed(tmp_path):
    arguments = ("matrix.zero_stage=2,3", "matrix.precision=fp32,bf16,fp16", "steps=40", "timing.enabled=true")
    done = on_gpus("run", tmp_path / "run", *arguments)
    assert set(done.outcomes.values()) == {"pass"}, done.stdout
    for costs in (cell["stacks"]["baseline"]["costs"] for cell in done.cells):
        assert costs["timed_runs"] == 3
        assert costs["peak_device_bytes"] > 0
        assert costs["collectives"] > 0
        assert costs["libraries"].keys() >= {"NCCL", "cuDNN", "CUDA"}


def test_a_leak_on_the_device_is_caught(tmp_path):
    fault = (f"candidate.injected-faults={INJECTOR}", "candidate.env.INJECTED_FAULT=one_tensor_leaks_each_step")
    (cell,) = on_gpus("run", tmp_path / "run", "matrix.zero_stage=2", *fault).cells
    assert [(one["measure"], one["observed"]) for one in blocking(cell)] == [("device_growth", 128 * 128 * 4)]
