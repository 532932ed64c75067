"""The judge's rules for what only runs on GPUs, or of large models, record."""

import math
from dataclasses import replace

import pytest

from runner.judge import known_issues
from runner.judge.references import REPEATS, ReferenceKey
from runner.protocol.measures import SKETCH_ELEMENTS
from runner.protocol.messages import NO_RACE_PROVOKED
from runner.report import scope
from runner.triage import target
from runner.triage.reproducer import checks
from tests.support.fake_costs import clocked, noisy, series, timed
from tests.support.fake_evidence import TENSORS, Run, healthy, scaled, without
from tests.support.fake_probes import CommandRun, changed, probed


def as_production(attempt):
    """It has no gradients, and only the last update."""
    update = attempt.traces["update"]
    kept = without(attempt, "gradients", "measured_grad_norm", "lr.0")
    return replace(kept, traces=kept.traces | {"update": update.select([12], update.tensors)})


def production_outcome(candidate):
    run = Run("matrix.zero_stage=2", "matrix.overlap_comm=true", gpus=2)
    twin = run.plan.cells[1].id
    run.set("baseline", as_production(healthy(10)), task=twin).set("candidate", candidate, task=twin)
    return [cell.outcome for cell in run.verdict().cells]


@pytest.mark.parametrize(
    ("candidate", "outcome"),
    [
        (healthy(11), "pass"),
        (scaled(healthy(11), 1.001, "loss", steps=[7]), "regression"),
        (scaled(healthy(11), math.nan, "loss", steps=[3]), "regression"),
        (scaled(healthy(11), 1.01, "update", tensor="mlp.weight"), "regression"),
        (without(healthy(11), "loss"), "incomplete"),
    ],
)
def test_a_production_twin_is_held_to_the_bands_of_its_probed_cell(candidate, outcome):
    assert production_outcome(as_production(candidate)) == ["pass", outcome]


@pytest.mark.parametrize(("stage", "gpus", "is_said"), [(2, 2, True), (3, 2, False), (2, 0, False)])
def test_a_run_on_gpus_that_provokes_no_race_says_so(stage, gpus, is_said):
    run = Run(f"matrix.zero_stage={stage}", gpus=gpus)
    assert any("No race" in line for line in scope.not_covered(run.manifest, run.verdict())) == is_said


def test_a_twin_that_could_delay_nothing_counts_for_no_race():
    run = Run("matrix.zero_stage=3", gpus=2)
    twin = as_production(healthy(11))
    twin = replace(twin, facts=twin.facts | {"assumed": [f"{NO_RACE_PROVOKED}, since it used no second stream."]})
    run.set("baseline", as_production(healthy(10)), task=run.plan.cells[1].id)
    verdict = run.set("candidate", twin, task=run.plan.cells[1].id).verdict()
    assert [cell.outcome for cell in verdict.cells] == ["pass", "pass"]
    assert any("No race" in line for line in scope.not_covered(run.manifest, verdict))


def skipping(run, stack, cell, steps):
    """Gives the cell a run that skipped those fp16 steps, and is right in all else."""
    key = ReferenceKey("reference", cell.reference_group, steps)
    with_skips = lambda seed: scaled(healthy(seed), 0, "applied", steps=list(steps)) if steps else healthy(seed)  # noqa: E731
    for repeat in range(1, REPEATS + 1):
        run.set("baseline", with_skips(repeat), task=key.task(repeat))
    for name in {"baseline", stack}:
        run.set(name, with_skips(0), task=key.task())
    run.set(stack, as_production(with_skips(11)) if cell.as_production else with_skips(11), task=cell.id)


@pytest.mark.parametrize(
    ("usual", "twin", "alone", "beside_a_baseline"),
    [
        ((1,), (1,), "pass", "pass"),
        ((1, 2), (1,), "pass", "pass"),
        ((), (3,), "incomplete", "incomplete"),
        ((), (3, 6), "fail", "regression"),
    ],
)
def test_a_race_that_fp16_takes_for_an_overflow_does_not_pass(usual, twin, alone, beside_a_baseline):
    for stacks, outcome in ((["baseline"], alone), (["baseline", "candidate"], beside_a_baseline)):
        run = Run("matrix.precision=fp16", gpus=2, stacks=stacks)
        for cell, steps in zip(run.plan.cells, (usual, twin), strict=True):
            skipping(run, "baseline", cell, usual)
            skipping(run, stacks[-1], cell, steps)
        assert [cell.outcome for cell in run.verdict().cells] == ["pass", outcome]


def test_a_twin_without_a_probed_cell_may_skip_only_what_the_baseline_does():
    run = Run("matrix.precision=fp16", "matrix.run_as=production", gpus=2)
    skipping(run, "candidate", run.plan.cells[0], (3, 6))
    assert "where the baseline skipped 0" in run.cell().lead.summary


@pytest.mark.parametrize(("steps", "outcome"), [((), "pass"), ((3, 6), "incomplete")])
def test_a_twin_with_no_other_run_to_be_held_to_may_skip_nothing(steps, outcome):
    run = Run("matrix.precision=fp16", "matrix.run_as=production", gpus=2, stacks=["baseline"])
    skipping(run, "baseline", run.plan.cells[0], steps)
    assert run.cell().outcome == outcome


def test_a_loss_that_is_not_finite_in_a_timed_run_blocks():
    diverged = clocked(0.1)
    diverged = replace(diverged, traces=diverged.traces | {"loss": series([2.0, 1.9, math.nan])})
    cell = timed([(clocked(0.1), diverged)] * 6).cell()
    assert cell.outcome == "regression"
    assert cell.lead.summary == "In a timed run, without deterministic mode: Loss is not finite at step 3."
    assert timed([(diverged, diverged)] * 6).cell().outcome == "incomplete"
    assert timed(noisy(1.0, 0.001, 6)).cell().outcome == "pass"


@pytest.mark.parametrize(("reason", "outcome"), [("OutOfMemoryError: CUDA", "incomplete"), ("KeyError: 'a'", "pass")])
def test_a_cell_never_passes_without_a_probe_that_ran_out_of_memory_on_both_stacks(reason, outcome):
    lacking = healthy(10)
    checks_left = {name: check for name, check in lacking.checks.items() if name != "live_weights"}
    run = Run().on_both(replace(lacking, checks=checks_left, failed_probes={"live_weights": reason}))
    assert run.cell().outcome == outcome


@pytest.mark.parametrize(("reason", "outcome"), [("OutOfMemoryError: CUDA", "incomplete"), ("KeyError: 'a'", "pass")])
def test_a_command_never_passes_without_such_a_probe_either(reason, outcome):
    run = CommandRun(make=lambda seed: changed(probed(seed), replace, failed_probes={"live_weights": reason}))
    assert run.cell().outcome == outcome


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_stage_0s_step_at_start_up_is_a_known_issue_in_both_half_precisions(precision):
    (issue,) = (issue for issue in known_issues.shipped() if "zero gradients at start-up" in issue.title)
    assert precision in issue.when["precision"]


@pytest.mark.parametrize(
    ("elements", "sketched", "factor", "outcome"),
    [
        (SKETCH_ELEMENTS + 1, ["candidate"], 1.01, "pass"),
        (SKETCH_ELEMENTS + 1, ["candidate"], 1.05, "regression"),
        (SKETCH_ELEMENTS, ["candidate"], 1.01, "regression"),
        (SKETCH_ELEMENTS + 1, ["baseline", "candidate"], 1.01, "regression"),
    ],
)
def test_an_estimated_size_of_an_update_may_differ_a_little_only_from_a_stored_exact_one(
    elements, sketched, factor, outcome
):
    def recorded(stack, seed):
        attempt = healthy(seed)
        facts = {"elements": dict.fromkeys(TENSORS, elements)} | ({"sketched": True} if stack in sketched else {})
        if stack == "candidate":
            attempt.traces["update"].values[:, :, 0] *= factor
        return replace(attempt, facts=attempt.facts | facts)

    run = Run()
    for stack in ("baseline", "candidate"):
        run.set(stack, recorded(stack, 10)).set(stack, recorded(stack, 0), task=run.reference())
    for repeat in range(1, REPEATS + 1):
        run.set("baseline", recorded("baseline", repeat), task=run.reference(repeat))
    assert run.cell().outcome == outcome


@pytest.mark.parametrize(("model", "count"), [("tiny-llama", 1), ("llama-200m", 0)])
def test_a_reproducer_checks_no_update_more_finely_than_the_runner_estimated_it(model, count):
    run = Run(f"matrix.model={model}").set("candidate", scaled(healthy(11), 1.02, "update"))
    assert len(checks.for_target(target.choose(run.manifest, run.verdict()))) == count
