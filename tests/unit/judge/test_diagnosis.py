"""Where a cell first goes wrong, why, and what is said first."""

import json
from dataclasses import replace

import numpy as np
import pytest

from runner.judge.judge import Criteria
from runner.protocol.module_points import ModulePoint
from runner.report import next_step
from runner.scheduler import diagnosis, run_verdict
from tests.support.fake_evidence import Run, ended, healthy, scaled
from tests.support.fake_traces import traced, with_traces, wrong_from

NORMS = ("grad_norm", "measured_grad_norm")


def failing_at(step=1, **options):
    run = Run(**options)
    return run.set(run.manifest.candidates[0].name, scaled(healthy(), 2, "loss", steps=range(step, 13)))


def pending(run):
    return diagnosis.pending(run.manifest, run.evidence, run.verdict())


@pytest.mark.parametrize(
    ("first", "phase", "module"),
    [
        (ModulePoint("start", "block.down.weight"), "loading", "block.down"),
        (ModulePoint("input", "block"), "forward", ""),
        (ModulePoint("weight", "block.down.weight"), "forward", "block.down"),
        (ModulePoint("output", "block.up"), "forward", "block.up"),
        (ModulePoint("input", "block.down"), "forward", "block"),  # as by an activation that is no module
        (ModulePoint("output", "block"), "forward", "block"),
        (ModulePoint("weight_gradient", "block.down.weight"), "backward", "block.down"),
        (ModulePoint("input_gradient", "block.down"), "backward", "block.down"),
        (ModulePoint("output_gradient", "block.up"), "backward", "block"),
        (ModulePoint("reduced_gradient", "block.down.weight"), "reduction", "block.down"),
        (ModulePoint("updated", "block.down.weight"), "update", "block.down"),
    ],
)
def test_the_first_wrong_point_gives_the_phase_and_the_module_though_later_ones_are_worse(first, phase, module):
    location = with_traces(failing_at(2), wrong_from(traced(), first, ranks=[1])).cell().lead.location
    assert (location.step, location.phase, location.module) == (1, phase, module)
    assert location.ranks == [1]


def test_against_the_reference_the_sums_and_another_scale_of_the_backward_pass_are_right():
    failing = wrong_from(traced(noise=1e-6, seed=2), ModulePoint("reduced_gradient", "block.down.weight"), step=3)
    for by_rank in failing.modules.values():
        for point, values in (item for points in by_rank for item in points.items()):
            if point.kind in ("output_gradient", "weight_gradient", "input_gradient"):
                values[1:] *= 2
    run = with_traces(failing_at(4, stacks=["baseline"]), failing, traced(ranks=1), traced(ranks=1, noise=1e-6))
    location = run.cell().lead.location
    assert (location.step, location.phase, location.module) == (3, "reduction", "block.down")
    assert "the reference's" in location.summary


@pytest.mark.parametrize(("own_noise", "module"), [(0, "block.up"), (0.01, "block")])
def test_a_fault_inside_the_noise_is_placed_only_while_the_runs_are_bitwise_equal(own_noise, module):
    failing = wrong_from(traced(noise=own_noise, seed=3, precision="bf16"), ModulePoint("output", "block.up"), 1.04)
    run = with_traces(failing_at(), failing, noisy=traced(noise=0.02, seed=1))
    assert run.cell().lead.location.module == module


def test_a_gradient_that_cancels_to_rounding_is_not_blamed():
    cancelled = ModulePoint("output_gradient", "block.up")
    failing = wrong_from(traced(noise=1e-7, seed=2), ModulePoint("updated", "block.down.weight"))
    noisy = wrong_from(traced(noise=1e-6, seed=1), cancelled, 2, alone=True)
    run = with_traces(failing_at(2), wrong_from(failing, cancelled, 10, alone=True), noisy=noisy)
    assert run.cell().lead.location.phase == "update"


def test_a_weight_that_an_update_inside_its_band_has_moved_is_that_updates_fault():
    failing = wrong_from(traced(noise=1e-7, seed=2), ModulePoint("updated", "block.up.weight"), 1.001, alone=True)
    wrong_from(failing, ModulePoint("weight", "block.up.weight"), 1.001, step=2)
    location = with_traces(failing_at(2), failing).cell().lead.location
    assert (location.step, location.phase, location.module) == (1, "update", "block.up")


def test_a_weight_with_no_gradient_at_all_is_placed_in_its_backward_pass():
    failing = traced()
    for points in failing.modules[1]:
        del points[ModulePoint("weight_gradient", "block.up.weight")]
    location = with_traces(failing_at(), failing).cell().lead.location
    assert (location.phase, location.module) == ("backward", "block.up")
    assert location.summary.endswith("The value is zero.")


def test_a_value_that_is_not_finite_names_its_rank_even_against_one_process():
    failing = wrong_from(traced(), ModulePoint("output", "block.down"), np.nan, ranks=[1])
    run = with_traces(failing_at(stacks=["baseline"]), failing, traced(ranks=1), traced(ranks=1, noise=1e-6))
    assert run.cell().lead.location.ranks == [1]


@pytest.mark.parametrize(
    "failing", [traced(noise=1e-6, seed=2), wrong_from(traced(), ModulePoint("input", "block"), step=5)]
)
def test_noise_and_what_comes_after_the_finding_are_no_location(failing):
    cell = with_traces(failing_at(), failing).cell()
    assert cell.lead.location is None
    assert any("every module is within the noise" in note for note in cell.notes)


def test_no_phase_is_blamed_where_the_one_before_it_could_not_be_compared():
    failing = wrong_from(traced(), ModulePoint("weight_gradient", "block.down.weight"))
    for points in failing.modules[1]:
        for point in [point for point in points if point.kind == "output"]:
            points[point][0] += 8  # padded to another length
    cell = with_traces(failing_at(), failing).cell()
    assert cell.lead.location is None
    assert any("differ in size" in note for note in cell.notes)


def test_a_traced_run_is_asked_for_once_and_changes_no_outcome_however_it_ends():
    run = failing_at()
    assert [request.stack for request in pending(run)] == ["candidate", "baseline", "baseline"]
    with_traces(run, ended("crash"))
    assert pending(run) == []
    assert run.cell().outcome == "regression"
    assert run.cell().lead.location is None


def test_a_run_is_finished_without_its_diagnosis(monkeypatch):
    monkeypatch.setattr("runner.scheduler.pending.setup_tasks", lambda *_: [])
    run = failing_at()
    run.manifest = run.manifest.model_copy(update={"asked": {"confirm": False}})
    assert pending(run)
    assert not run_verdict.current_verdict(run.manifest, run.evidence, Criteria()).unfinished


def test_a_crash_is_not_traced():
    assert pending(Run().set("candidate", ended("crash"))) == []


def configured(attempt, trainer=None, **config):
    facts = {"effective_config": json.dumps(config), "trainer_settings": json.dumps(trainer or {})}
    return replace(attempt, facts=attempt.facts | facts)


def with_old_settings(run, is_right):
    """Answers each run with old settings that is asked for. Returns what was asked."""
    asked = []
    while requests := [request for request in pending(run) if request.spec["old_settings"]]:
        for request in requests:
            asked.append(request.spec["old_settings"])
            attempt = healthy(7) if is_right(request.spec["old_settings"]) else scaled(healthy(), 2, "loss")
            run.set("candidate", attempt, task=request.task)
    return asked


@pytest.fixture
def changed_defaults():
    old = configured(healthy(), {"optim": "adamw_torch"}, gradient_clipping="0.0", **{"zero_config.stage": "2"})
    new = configured(healthy(), {"optim": "fused"}, gradient_clipping="1.0", **{"zero_config.stage": "2"})
    run = Run().set("baseline", old).set("candidate", scaled(new, 2, "loss"))
    return run.set("candidate", scaled(healthy(), 2, "loss"), task=run.reference())  # which follows the new default


def test_of_several_changed_settings_the_one_whose_old_value_mends_the_cell_is_the_cause(changed_defaults):
    assert changed_defaults.cell().lead.cause is None
    with_old_settings(changed_defaults, lambda settings: settings.get("ds.gradient_clipping") == 0)
    cell = changed_defaults.cell()
    assert cell.outcome == "regression"
    assert [(setting.name, setting.before, setting.after) for setting in cell.lead.cause.settings] == [
        ("ds.gradient_clipping", 0.0, 1.0)
    ]
    assert "set gradient_clipping to 0.0 in your DeepSpeed config" in cell.lead.cause.summary


def test_settings_that_mend_it_only_together_are_named_together(changed_defaults):
    with_old_settings(changed_defaults, lambda settings: len(settings) == 2)
    assert "optim to 'adamw_torch' in TrainingArguments and gradient" in changed_defaults.cell().lead.cause.summary


def test_a_changed_setting_is_not_blamed_if_its_old_value_does_not_help(changed_defaults):
    assert len(with_old_settings(changed_defaults, lambda settings: False)) == 1
    assert changed_defaults.cell().lead.cause is None
    assert any("fails with the old values too" in note for note in changed_defaults.cell().notes)


def test_no_setting_is_tried_where_the_cell_agrees_with_the_baseline_as_it_is(changed_defaults):
    changed_defaults.set("candidate", configured(healthy(5), gradient_clipping="1.0"))
    assert changed_defaults.cell().outcome == "regression"
    assert with_old_settings(changed_defaults, lambda settings: True) == []


@pytest.mark.parametrize("factor", [0, 0.5])
def test_one_modules_gradient_comes_before_the_norm_that_it_has_moved(factor):
    attempt = scaled(scaled(healthy(), 0.998, *NORMS), factor, "gradients", tensor="norm.weight")
    assert Run().set("candidate", attempt).cell().lead.tensors == ["norm.weight"]


def test_a_module_that_is_never_updated_comes_before_the_loss_that_it_has_moved():
    attempt = scaled(scaled(healthy(), 1.01, "loss", steps=range(2, 13)), 0, "update", tensor="norm.weight")
    assert Run().set("candidate", attempt).cell().lead.tensors == ["norm.weight"]


def next_step_of(run):
    run.manifest = run.manifest.model_copy(update={"arguments": ["matrix.grad_accum=4"]})
    return next_step.of(run.manifest, run.verdict(), run.manifest.candidates[0])


def test_the_next_step_blames_the_only_change_and_otherwise_gives_the_command_that_finds_out():
    alone = next_step_of(failing_at().changing("deepspeed", "1.0", "2.0"))
    assert alone.sentence.startswith("The change of deepspeed is to blame")
    both = next_step_of(failing_at().changing("deepspeed", "1.0", "2.0").changing("transformers", "4", "5"))
    assert "which of deepspeed and transformers is to blame" in both.sentence
    assert both.command == (
        "python -m runner bisect matrix.grad_accum=4 candidate.deepspeed=2.0 candidate.transformers=5 "
        "cells=tiny-llama-z3-n1-fp32-ga4"
    )
    assert next_step_of(Run()) is None
