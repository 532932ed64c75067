"""Each driver, scenario and strategy on real ranks. The release sweep crosses them; these only show that each works."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support.real_runs import ROOT, blocking, qualify, with_faults

pytestmark = pytest.mark.training

CELLS = [
    {"driver": "trainer", "scenario": "resume", "resume_from": "epoch", "grad_accum": 4},
    {"driver": "accelerate", "scenario": "export", "zero_stage": 2, "adapter": "lora"},
    {"driver": "engine_manual", "scenario": "generate", "grad_accum": 4, "checkpointing": "reentrant"},
    {"driver": "engine_autograd", "scenario": "two_models"},
    {"scenario": "resume", "resume_from": "universal", "zero_stage": 2},
    {"scenario": "init"},
    {"driver": "trainer", "parallel": "ddp", "rows": "padded", "grad_accum": 4},
    {"parallel": "fsdp2", "scenario": "resume", "rows": "packed"},
    {"parallel": "tp", "scenario": "export"},
    {"parallel": "autotp", "zero_stage": 1},
]


def test_every_way_of_training_matches_plain_pytorch_on_the_default_stack(tmp_path):
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep" / "ways.yaml").write_text(json.dumps({"steps": 6, "include": CELLS, "exclude": [{}]}))
    finished = qualify(tmp_path / "run", "--config-dir", tmp_path, "+sweep=ways")
    assert finished.status == 0, finished.stdout
    assert list(finished.outcomes.values()) == ["pass"] * len(CELLS), finished.stdout


@pytest.mark.slow
def test_a_model_folder_trains_on_the_users_own_data(tmp_path):
    made = qualify(tmp_path / "first", "matrix.zero_stage=1", "steps=2")
    lines = [{"prompt": f"{n} and {n}?", "completion": f"That makes {2 * n}." * (1 + n % 3)} for n in range(40)]
    (tmp_path / "my data.jsonl").write_text("\n".join(map(json.dumps, lines)))
    own = (f"matrix.model={made.out / 'inputs/weights.tiny-llama'}", f"data={tmp_path / 'my data.jsonl'}")
    finished = qualify(tmp_path / "run", *own, "matrix.rows=padded,packed", "steps=4")
    assert list(finished.outcomes.values()) == ["pass", "pass"]
    assert finished.cell(rows="packed")["stacks"]["baseline"]["first_loss"] > 3  # it has never seen such text


@pytest.mark.slow
def test_the_oldest_supported_releases_run_each_driver(tmp_path):
    oldest = ("baseline.deepspeed=0.14.4", "baseline.transformers=4.45.2", "baseline.accelerate=1.0.1")
    matrix = ("matrix.zero_stage=2,3", "matrix.driver=engine,trainer,accelerate", "steps=4")
    finished = qualify(tmp_path / "run", *oldest, *matrix)
    assert list(finished.outcomes.values()) == ["pass"] * 6, finished.stdout


@pytest.mark.slow
def test_a_second_zero_3_engine_crashes_with_kernels_on_the_release_that_has_the_fault(tmp_path):
    pins = ("baseline.deepspeed=0.18.9", "baseline.kernels=0.12.3", "baseline.transformers=5.5.4")
    finished = qualify(
        tmp_path / "run",
        "+sweep=two-models",
        "matrix.zero_stage=3",
        *pins,
        "candidate.transformers=5.5.3",
        "confirm=false",
        "diagnose=false",
    )
    assert_only_the_candidate_crashes(finished.cell(), "pop from an empty deque")


@pytest.mark.slow
def test_loss_backward_crashes_on_the_release_that_has_the_fault(tmp_path):
    finished = qualify(tmp_path / "run", "+sweep=autograd", "baseline.deepspeed=0.18.3", "candidate.deepspeed=0.18.2")
    assert finished.cell(driver="engine")["outcome"] == "pass"
    assert_only_the_candidate_crashes(finished.cell(driver="engine_autograd"), "KeyError: 0")


@pytest.mark.slow
def test_a_checkpoint_loaded_onto_the_meta_device_fails_at_stage_3_alone(tmp_path):
    finished = with_faults(
        tmp_path,
        "checkpoint_loaded_onto_the_meta_device",
        "+sweep=loading",
        "matrix.scenario=train",
        "confirm=false",
        "diagnose=false",
    )
    assert list(finished.outcomes.values()) == ["pass", "pass", "regression"]
    assert_only_the_candidate_crashes(finished.cell(zero_stage=3), "Cannot copy out of meta tensor")


@pytest.mark.slow
def test_logits_left_sharded_show_in_generation_alone(tmp_path):
    finished = with_faults(
        tmp_path,
        "logits_left_sharded_in_generation",
        "+sweep=tensor-parallel",
        "matrix.parallel=tp",
        "confirm=false",
        "diagnose=false",
    )
    assert list(finished.outcomes.values()) == ["pass", "regression"]
    assert {finding["signal"] for finding in finished.cell(scenario="generate")["findings"]} == {"generate"}


def assert_only_the_candidate_crashes(cell, message):
    assert cell["outcome"] == "regression"
    assert {finding["stack"] for finding in cell["findings"]} == {"candidate"}
    assert any(message in finding["summary"] for finding in blocking(cell))


def test_a_build_that_is_killed_leaves_no_lock_to_wait_for(tmp_path):
    script = (
        "import sys, time; from runner.worker.compat.patches import _BuildLock\n"
        "lock = _BuildLock(sys.argv[1]); lock.try_acquire(); print('building', flush=True); time.sleep(600)"
    )

    def build():
        return subprocess.Popen([sys.executable, "-c", script, tmp_path / "lock"], stdout=subprocess.PIPE, cwd=ROOT)

    with build() as first:
        assert first.stdout.readline() == b"building\n"
        with build() as second:
            os.set_blocking(second.stdout.fileno(), False)
            time.sleep(1)
            waited = not second.stdout.read()
            first.send_signal(signal.SIGKILL)
            os.set_blocking(second.stdout.fileno(), True)
            went_on = second.stdout.readline()
            second.kill()
    assert waited is True
    assert went_on == b"building\n"
