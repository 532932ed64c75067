"""Axes that set a library's own options, a sweep's optional cells, and cells from DeepSpeed's schema."""

import json

import pytest

from runner.dsconfig.schema import ConfigSchema
from runner.errors import UsageError
from runner.plan import request

BUCKET = "ds.zero_optimization.reduce_bucket_size"


def plan(*arguments, **options):
    return request.read(arguments, **options).plan


def sweep(config_dir, text, *arguments):
    return request.read(["+sweep=mine", *arguments], [config_dir(sweep__mine=text)]).plan


def test_any_key_of_the_config_is_an_axis_whose_cells_share_the_plain_reference():
    small, large, plain = plan(f"matrix.{BUCKET}=[1000,5e8,default]").cells
    assert small.id == "tiny-llama-z3-n1-fp32-reduce_bucket_size_1000"
    assert small.ds_config["zero_optimization"]["reduce_bucket_size"] == 1000
    assert large.axes[BUCKET] == 500_000_000
    assert plain.id == "tiny-llama-z3-n1-fp32"
    assert small.reference_group == plain.reference_group


@pytest.mark.parametrize(
    ("typed", "value"),
    [("true", True), ("False", False), ("null", None), ("0.5", 0.5), ("fp32", "fp32"), ("[[0.9, 0.99]]", [0.9, 0.99])],
)
def test_a_value_reaches_the_config_with_its_type(typed, value):
    (cell,) = plan(f"matrix.ds.section.key={typed}").cells
    assert json.dumps(cell.ds_config["section"]) == json.dumps({"key": value})


def test_a_sweep_may_nest_its_keys_or_dot_them_and_exclude_by_them(config_dir):
    text = """
matrix:
  ds: {zero_optimization: {reduce_scatter: [true, false]}}
  ds.prescale_gradients: [true, false]
exclude:
  - {ds.prescale_gradients: true, ds.zero_optimization.reduce_scatter: true}
"""
    cells = sweep(config_dir, text).cells
    found = {
        (cell.ds_config["prescale_gradients"], cell.ds_config["zero_optimization"]["reduce_scatter"]) for cell in cells
    }
    assert found == {(False, True), (True, False), (False, False)}


def test_a_key_is_laid_over_the_users_config_and_reaches_their_command(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2, "reduce_bucket_size": 7}}))
    cells = plan(f"ds_config={tmp_path}/ds.json", "command=train {{ds_config}}", f"matrix.{BUCKET}=8,9").cells
    assert [cell.ds_config["zero_optimization"]["reduce_bucket_size"] for cell in cells] == [8, 9]
    assert len({cell.id for cell in cells}) == 2
    assert len({cell.reference_group for cell in cells}) == 1


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("matrix.ds.zero_optimization.stage=2", "decided by matrix.zero_stage"),
        ("matrix.trainer.bf16=true", "decided by matrix.precision"),
        ("matrix.ds.scheduler.params.warmup_num_steps=2", "Set matrix.ds.scheduler.type too"),
        ("matrix.trainer.hub_token=hf_secret", "store a secret"),
        ('matrix.ds.wandb={"enabled": true}', "send a test run to your services"),
        ("matrix.peft.lora_dropout=0.1", "differ at random"),
        ("matrix.ds.gradient_clipping=abc", "is a number"),
        ("matrix.ds.zero_optimization.reduce_scatter=maybe", "is true or false"),
        ("matrix.ds.optimizer.params=3", "is a section"),
        ("ds.dump_state=true", "Did you mean matrix.ds.dump_state=true"),
    ],
)
def test_a_key_that_cannot_be_an_axis_is_refused_with_its_cure(argument, message):
    with pytest.raises(UsageError, match=message):
        plan(argument)


def test_an_option_of_a_library_that_the_cell_does_not_use_is_a_skip():
    planned = plan("matrix.peft.use_dora=true", "matrix.adapter=none,lora")
    assert [cell.axes["adapter"] for cell in planned.cells] == ["lora"]
    assert "needs an adapter" in planned.skipped[0].reason


def test_an_option_that_may_change_the_result_gets_a_reference_or_a_control_of_its_own():
    with_dora, without = plan("matrix.adapter=lora", "matrix.peft.use_dora=true,default").cells
    assert with_dora.reference_group != without.reference_group
    (smoothed,) = plan("matrix.driver=trainer", "matrix.trainer.label_smoothing_factor=0.1").cells
    assert smoothed.unfollowed == "trainer.label_smoothing_factor"
    (with_workers,) = plan("matrix.driver=trainer", "matrix.trainer.dataloader_num_workers=1").cells
    assert with_workers.unfollowed is None


def test_only_a_loop_that_changes_the_result_needs_another_reference():
    plain, two_forwards, frozen = plan("matrix.loop=plain,two_forwards,frozen_layers").cells
    assert two_forwards.reference_group == plain.reference_group
    assert frozen.reference_group != plain.reference_group


def test_the_libraries_defaults_leave_only_what_the_axes_ask_for():
    (cell,) = plan("matrix.defaults=library").cells
    assert cell.ds_config["zero_optimization"] == {"stage": 3}
    assert "gradient_clipping" not in cell.ds_config


def test_a_command_keeps_its_own_axes_named_loop_and_defaults():
    cells = plan("command=train {{loop}} {{defaults}}", "matrix.loop=a,b", "matrix.defaults=library").cells
    assert [cell.axes["loop"] for cell in cells] == ["a", "b"]
    assert "gradient_clipping" in cells[0].ds_config


def test_optional_cells_are_small_matrices_that_need_not_be_tested(config_dir):
    text = "optional:\n  mine:\n    - {zero_stage: [1, 2], loop: two_forwards}\n    - {precision: fp16}"
    planned = sweep(config_dir, text, "matrix.precision=bf16")
    assert [cell.id for cell in planned.cells] == [f"tiny-llama-z{stage}-n1-bf16-two_forwards" for stage in (1, 2)]
    assert all(cell.optional for cell in planned.cells)
    assert [requested.name for requested in planned.requested] == ["precision=bf16"]


def schema(**keys):
    schedulers = {"Cycle": {"cycle_max_lr": None, "first_stair_count": 0}}
    return ConfigSchema.model_validate({"keys": keys, "optimizers": ["novel"], "schedulers": schedulers})


def test_the_options_sweep_tries_whatever_keys_the_candidate_has():
    old = schema(**{"zero_optimization.dropped": {"default": True}})
    new = schema(
        **{
            "zero_optimization.stage3_novel_flag": {"default": False},
            "zero_optimization.novel_bucket_size": {"default": 10**9},
            "novel.enabled": {"default": False},
            "novel.mode": {"default": "a", "choices": ["a", "b"]},
            "novel_dtype": {},
            "tracker.enabled": {"default": False},
            "tracker.api_key": {},
            "old_name": {"default": False, "deprecated": True},
        }
    )
    cells = plan("+sweep=options", "candidate.deepspeed=9", schemas=[old, new]).cells
    tried = {(name, value) for cell in cells for name, value in cell.axes.items() if name.startswith("ds.")}
    assert tried >= {
        ("ds.zero_optimization.stage3_novel_flag", "true"),
        ("ds.zero_optimization.novel_bucket_size", 1000),
        ("ds.zero_optimization.novel_bucket_size", 1_000_000),
        ("ds.novel_dtype", "bf16"),
        ("ds.optimizer.type", "novel"),
        ("ds.scheduler.params.first_stair_count", 2),
    }
    assert not [name for name, _ in tried if "dropped" in name or "tracker" in name or "old_name" in name]
    (other_mode,) = (cell for cell in cells if "ds.novel.mode" in cell.axes)
    assert other_mode.ds_config["novel"] == {"enabled": True, "mode": "b"}


def test_another_type_of_scheduler_does_not_inherit_the_configs_parameters(tmp_path):
    scheduler = {"type": "WarmupLR", "params": {"warmup_num_steps": 3}}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}, "scheduler": scheduler}))
    same, other = plan(f"ds_config={tmp_path}/ds.json", "matrix.ds.scheduler.type=WarmupLR,LRRangeTest").cells
    assert same.ds_config["scheduler"] == scheduler
    assert other.ds_config["scheduler"] == {"type": "LRRangeTest"}


def test_an_optional_cell_keeps_its_loop_under_a_candidates_own_config(tmp_path):
    for name, stage in (("a", 2), ("b", 3)):
        (tmp_path / f"{name}.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))
    configs = (f"ds_config={tmp_path}/a.json", f"candidate.ds_config={tmp_path}/b.json")
    planned = plan(*configs, "optional={mine:[{loop:frozen_layers}]}")
    assert {(cell.axes["loop"], cell.axes["zero_stage"]) for cell in planned.changed["candidate"].values()} == {
        ("frozen_layers", 3)
    }


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["matrix.loop=plain,edited_state", "steps=2"], "needs at least steps=4"),
        (["matrix.loop=plain,group_rates", "matrix.ds.optimizer.type=AdamW"], "needs the script's own optimizer"),
        (["matrix.loop=plain,plugin_arguments", "matrix.driver=accelerate", "matrix.ds.dump_state=true"], "takes no"),
        (
            ["matrix.loop=plain,plugin_arguments", "matrix.driver=accelerate", "matrix.overlap_comm=true"],
            "overlap_comm=default",
        ),
        (["matrix.loop=plain,merged_adapter"], "It needs adapter=lora"),
        (["matrix.optimizer=adamw,sgd", "matrix.ds.optimizer.type=AdamW"], "would replace optimizer=sgd"),
    ],
)
def test_a_value_that_would_have_no_effect_is_left_out(arguments, reason):
    (skip,) = plan(*arguments).skipped
    assert reason in skip.reason
