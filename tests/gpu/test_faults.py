"""Faults are caught on a GPU as they are on the CPU."""

import pytest

from tests.support.gpu_runs import on_gpus, with_fault
from tests.support.real_runs import blocking

pytestmark = pytest.mark.gpu


def test_the_hpz_sweep_blocks_deepspeed_0_18_2(tmp_path):
    pins = ("baseline.deepspeed=0.18.3", "candidate.deepspeed=0.18.2")
    done = on_gpus(tmp_path / "run", "+sweep=hpz", "procs_per_node=2", *pins)
    assert done.status == 1, done.stdout + done.stderr
    assert {(cell["axes"]["hpz"], cell["outcome"]) for cell in done.cells} == {(1, "pass"), (2, "regression")}


def test_a_leak_on_the_device_is_caught(tmp_path):
    done = on_gpus(
        tmp_path / "run", "matrix.zero_stage=2", "procs_per_node=2", *with_fault("one_tensor_leaks_each_step")
    )
    (cell,) = done.cells
    assert [(one["measure"], one["observed"]) for one in blocking(cell)] == [("device_growth", 128 * 128 * 4)]
