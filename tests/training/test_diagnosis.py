"""Where and why a cell goes wrong, on real stacks."""

import json

import pytest

from benchmarks import recipes
from tests.support.real_runs import INJECTOR, blocking, qualify, with_faults

pytestmark = [pytest.mark.training, pytest.mark.slow]
MODULE = "model.layers.1.mlp.up_proj"
IN_EACH_PHASE = {
    "loading": f"wrong_loading@{MODULE}@1.1",
    "forward": f"wrong_forward@{MODULE}@1.1@1",
    "backward": f"wrong_backward@{MODULE}@1.1@1",
    "reduction": f"wrong_reduction@{MODULE}@1.1",
    "update": f"wrong_update@{MODULE}@1.1",
    "save": f"wrong_save@{MODULE}@1.1",
}
SCRIPT = ("command=python train.py --deepspeed {{ds_config}} --output_dir {{output_dir}}", "command.repeats=1")


def location_in(cell):
    location = blocking(cell)[0]["location"]
    return location["phase"], location["module"]


def test_a_fault_in_each_phase_is_placed(tmp_path):
    cell = "only=[{zero_stage:3,grad_accum:2,checkpointing:reentrant,scenario:export}]"
    finished = with_faults(tmp_path, list(IN_EACH_PHASE.values()), cell, "steps=4", "confirm=false")
    assert [location_in(cell) for cell in finished.cells] == [(phase, MODULE) for phase in IN_EACH_PHASE]
    assert [blocking(cell)[0]["location"]["ranks"] for cell in finished.cells[1:3]] == [[1], [1]]


def test_with_one_stack_the_lost_gradients_of_0_17_6_are_placed_against_the_reference(tmp_path):
    finished = qualify(tmp_path / "run", "matrix.zero_stage=2", "matrix.grad_accum=4", "baseline.deepspeed=0.17.6")
    assert location_in(finished.cell())[0] == "reduction"


def test_a_fault_inside_a_users_command_is_placed(tmp_path):
    faults = json.dumps([IN_EACH_PHASE["backward"], IN_EACH_PHASE["update"]])
    candidates = (f"candidate.injected-faults={INJECTOR}", f"candidate={{env:{{INJECTED_FAULT:{faults}}}}}")
    arguments = (*SCRIPT, "ds_config=zero2.json", "matrix.zero_stage=3", *candidates, "confirm=false")
    finished = qualify(tmp_path / "run", *arguments, cwd=recipes.SCRIPTS)
    assert [location_in(cell) for cell in finished.cells] == [("backward", MODULE), ("update", MODULE)]


@pytest.mark.parametrize("job", [(), SCRIPT])
def test_deepspeeds_new_default_for_clipping_is_named_as_the_cause(tmp_path, job):
    zero = {"stage": 2, "reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
    config = tmp_path / "mine.json"
    config.write_text(json.dumps({"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero}))
    stacks = ("baseline.deepspeed=0.17.5", "candidate.deepspeed=0.20.3")
    finished = qualify(tmp_path / "run", *job, f"ds_config={config}", *stacks, "confirm=false", cwd=recipes.SCRIPTS)
    assert finished.status == 1
    assert blocking(finished.cell())[0]["cause"]["settings"] == [
        {"name": "ds.gradient_clipping", "before": 0.0, "after": 1.0}
    ]
    assert "set gradient_clipping to 0.0" in (finished.out / "report.md").read_text()


def test_a_new_default_of_trainer_is_named_as_the_cause(tmp_path):
    finished = with_faults(tmp_path, "trainer_smooths_labels_by_default", "matrix.driver=trainer", "confirm=false")
    assert blocking(finished.cell())[0]["cause"]["settings"] == [
        {"name": "trainer.label_smoothing_factor", "before": 0.0, "after": 0.1}
    ]


def test_optimizer_state_that_a_resume_loses_is_placed_in_the_first_update_after_it(tmp_path):
    finished = with_faults(tmp_path, "optimizer_state_not_loaded", "matrix.scenario=resume", "confirm=false")
    location = blocking(finished.cell())[0]["location"]
    assert location["summary"].startswith("Step 7, after resuming, update:")
