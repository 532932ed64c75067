"""The probes inside a script that knows nothing of the runner, on a GPU."""

import shutil

import pytest

from benchmarks import recipes
from tests.support.gpu_runs import on_gpus

pytestmark = pytest.mark.gpu


def test_a_trainer_script_under_deepspeed_is_probed_and_passes(tmp_path):
    job = shutil.copytree(recipes.SCRIPTS, tmp_path / "job")
    arguments = (*recipes.TRAINER, "matrix.overlap_comm=true", "procs_per_node=2", "steps=6", "command.repeats=1")
    arguments += ("baseline.env.USE_HUB_KERNELS=NO",)  # the machine may have no network
    done = on_gpus(tmp_path / "run", *arguments, "candidate.env.DISABLE_ADDMM_CUDA_LT=1", cwd=job)
    assert list(done.outcomes.values()) == ["pass", "pass"], done.stdout
    assert done.cell(run_as="production")["ran"].endswith("on 2 ranks")
