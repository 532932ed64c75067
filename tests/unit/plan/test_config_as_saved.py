"""A sweep varies the user's config, and also runs it as it stands."""

import json

import pytest

from runner.plan import request
from tests.support.fake_evidence import Run, ended

MINE = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 0.5,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
    "scheduler": {"type": "OneCycle", "params": {"cycle_min_lr": 1e-4, "cycle_max_lr": 1e-3}},
    "data_types": {"grad_accum_dtype": "fp32"},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
}
SAME_BATCH = {"gradient_accumulation_steps": 2}


@pytest.fixture
def saved(tmp_path):
    def write(content=MINE, name="mine"):
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
        return tmp_path / f"{name}.json"

    return write


def as_saved(cells):
    return [cell for cell in cells if cell.ds_config and MINE.items() <= cell.ds_config.items()]


@pytest.mark.parametrize("sweep", ["release", "smoke", "hpz", "zero", "offload", "tensor-parallel", "two-models"])
def test_the_file_as_saved_is_a_cell_of_every_sweep_and_must_be_tested(saved, sweep):
    plan = request.read([f"+sweep={sweep}", f"ds_config={saved()}"]).plan
    ids = {cell.id for cell in as_saved(plan.cells)}
    assert ids & {requested.name for requested in plan.requested}


def test_its_own_values_join_the_axes_and_what_deepspeed_refuses_with_them_is_left_out(saved):
    cells = request.read(["+sweep=release", f"ds_config={saved()}"]).plan.cells
    for axis, value in (("optimizer", "own"), ("schedule", "own"), ("grad_accum", 3)):
        with_value = [cell for cell in cells if cell.axes[axis] == value]
        assert {cell.axes["zero_stage"] for cell in with_value} == {0, 1, 2, 3}
        assert {"engine", "trainer", "accelerate"} <= {cell.axes["driver"] for cell in with_value}
    at_stage_0 = [cell for cell in cells if cell.ds_config and cell.axes["zero_stage"] == 0]
    assert {cell.axes["precision"] for cell in at_stage_0} == {"fp32"}


def test_a_sweeps_value_that_the_config_rules_out_does_not_leave_the_verdict_undecided(saved):
    half = saved(MINE | {"data_types": {"grad_accum_dtype": "bf16"}})
    arguments = ("+sweep=zero", f"ds_config={half}", "matrix.precision=fp32")
    plan = request.read(arguments).plan
    assert 0 not in {cell.axes["zero_stage"] for cell in plan.cells}
    assert plan.untestable() == {}
    assert list(request.read([*arguments, "matrix.zero_stage=0,2"]).plan.untestable()) == ["zero_stage=0"]


@pytest.mark.parametrize(("stage", "status"), [(3, 0), (1, 3)])
def test_what_the_stack_refuses_is_left_out_unless_it_is_the_file_as_saved(saved, stage, status):
    run = Run("+sweep=zero", f"ds_config={saved({'zero_optimization': {'stage': 1}, 'gradient_clipping': 1})}")
    for cell in run.plan.cells:
        if cell.axes["zero_stage"] == stage:
            run.on_both(ended("unsupported", "DeepSpeed refuses this config (ValueError: no)"), task=cell.id)
    assert run.verdict().exit_status == status


def test_a_file_that_cannot_run_as_saved_is_untested_whatever_the_sweep_makes_of_it(saved):
    wide = saved({"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8}})
    assert list(request.read(["+sweep=hpz", f"ds_config={wide}"]).plan.untestable()) == [
        "tiny-llama-z3-hpz8-n1-fp32-mine"
    ]


def test_the_command_line_still_replaces_its_values_and_the_plan_keeps_which(saved):
    plan = request.read(["+sweep=hpz", f"ds_config={saved()}", "matrix.precision=fp32"]).plan
    assert {cell.axes["precision"] for cell in plan.cells} == {"fp32"}
    assert plan.overridden == {"mine.json": ["precision=bf16"]}


def test_a_candidates_config_is_run_as_saved_beside_the_baselines(saved):
    old = saved({"zero_optimization": {"stage": 1}, "bf16": {"enabled": True}}, "old")
    plan = request.read(["+sweep=hpz", f"ds_config={old}", f"candidate.ds_config={saved(MINE | SAME_BATCH)}"]).plan
    stages = [cell.ds_config["zero_optimization"] for cell in plan.changed["candidate"].values()]
    assert MINE["zero_optimization"] in stages
    assert plan.untestable() == {}
