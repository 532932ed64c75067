"""Models that cannot be prepared, and the noise and the faults of models unlike the built-in ones."""

from dataclasses import replace

import pytest

from runner.errors import UsageError
from runner.judge.known_issues import KnownIssue
from runner.judge.references import FUSED_REPEAT, REPEATS
from runner.report import architectures
from runner.scheduler import pending
from runner.store.attempt import Attempt, Evidence, Trace
from tests.support.fake_evidence import Run, healthy, scaled

CANNOT = Attempt("", "", 0, "unusable", "transformers has no model type x.")


def without_a_model(run, name, stacks=("baseline", "candidate")):
    for stack in stacks:
        run.set(stack, CANNOT, task=f"weights.tiny.{name}")
    run.attempts = {key: own for key, own in run.attempts.items() if f"tiny.{name}-" not in key[1]}
    return run


def test_a_named_model_that_cannot_be_prepared_costs_its_own_cells_and_the_pass():
    run = without_a_model(Run("matrix.model=tiny:llama,tiny:x", "matrix.zero_stage=2,3"), "x")
    verdict = run.verdict()
    assert [cell.outcome for cell in verdict.cells] == ["pass", "pass", "skipped", "skipped"]
    assert [(gap.name, "has no model type x" in gap.reason) for gap in verdict.untested] == [("model=tiny:x", True)]
    assert verdict.qualified is None
    assert pending.measurements(run.manifest, run.evidence) == []


def test_a_shipped_sweep_qualifies_without_a_type_that_no_stack_has_and_lists_it():
    run = without_a_model(Run("+sweep=models"), "gpt_oss")
    verdict = run.verdict()
    assert verdict.qualified
    models = architectures.of(run.manifest, run.evidence, verdict.cells)
    assert models.setups == ["z2 accelerate", "z3", "z3 trainer", "fsdp2"]
    assert models.models_by_outcome()["skipped"] == ["tiny:gpt_oss"]
    assert "has no model type" in next(row.remark for row in models.rows if row.model == "tiny:gpt_oss")


def test_each_stack_tries_to_prepare_a_model_and_a_run_with_none_is_refused():
    def stacks_that_try(*failed):
        run = without_a_model(Run("matrix.model=tiny:x"), "x", failed)
        tasks = pending.setup_tasks(run.manifest, run.evidence, Evidence({}))
        return [task.stack for task in tasks if task.kind == "weights"]

    assert stacks_that_try() == ["baseline"]
    assert stacks_that_try("baseline") == ["candidate"]
    with pytest.raises(UsageError, match="tiny:x cannot be prepared: transformers has no model type x"):
        stacks_that_try("baseline", "candidate")


def test_a_shrunk_model_is_saved_by_the_older_transformers():
    run = Run("matrix.model=tiny:llama").changing("transformers", "5.10.1", "5.9.0")
    tasks = pending.setup_tasks(run.manifest, run.evidence, Evidence({}))
    assert [task.stack for task in tasks if task.kind == "weights"] == ["candidate"]


def test_a_fault_in_the_fused_attention_does_not_widen_the_bands():
    run = Run(stacks=("baseline",))
    run.set("baseline", scaled(healthy(1), 1.0001, "loss"), task=run.reference(FUSED_REPEAT))
    assert run.set("baseline", scaled(healthy(9), 1.0001, "loss")).cell().outcome == "fail"


def with_a_gradient_of(size, attempt):
    trace = attempt.traces["gradients"]
    values = trace.values.copy()
    values[:, 0] *= size / values[0, 0, 0]
    return replace(attempt, traces=attempt.traces | {"gradients": Trace(trace.steps, trace.tensors, values)})


@pytest.mark.parametrize(("size", "outcome"), [(2e-8, "pass"), (1e-3, "fail")])
def test_a_gradient_that_is_all_rounding_error_need_only_stay_negligible(size, outcome):
    run = Run(stacks=("baseline",))
    for repeat in range(REPEATS + 1):
        attempt = with_a_gradient_of(1e-17 if repeat == REPEATS else 1e-9, healthy(repeat))
        run.set("baseline", attempt, task=run.reference(repeat))
    assert run.set("baseline", with_a_gradient_of(size, healthy(9))).cell().outcome == outcome


@pytest.mark.parametrize(("pattern", "outcome"), [("Bert*", "known"), ("Llama*", "regression")])
def test_an_entry_can_name_the_architectures_that_it_covers(monkeypatch, pattern, outcome):
    run = Run().set("candidate", scaled(healthy(), 2, "loss"))
    inputs = {"inputs/weights.tiny-llama": {"architecture": "BertForMaskedLM"}}
    monkeypatch.setattr(Run, "evidence", Evidence(run.attempts, inputs))
    waiver = KnownIssue(title="Accepted", architectures=[pattern], symptom={"signal": "loss"})
    assert run.cell(waivers=[waiver]).outcome == outcome


def with_names(attempt, *tensors):
    traces = {
        name: Trace(trace.steps, tensors, trace.values) if len(trace.tensors) > 1 else trace
        for name, trace in attempt.traces.items()
    }
    return replace(attempt, traces=traces, facts=attempt.facts | {"elements": dict.fromkeys(tensors, 100)})


def renamed_on_the_candidate(make):
    run = Run()
    for (stack, task), (attempt,) in list(run.attempts.items()):
        loaded = attempt.traces | {"weights": healthy(noise=0).traces["gradients"]}
        attempt = with_names(replace(attempt, traces=loaded), "a", "b", "c")
        run.set(stack, make(attempt) if stack == "candidate" else attempt, task=task)
    return run.cell()


def test_a_tensor_that_a_release_renames_is_still_compared():
    assert renamed_on_the_candidate(lambda attempt: with_names(attempt, "a", "b", "tower.c")).outcome == "pass"
    wrong = renamed_on_the_candidate(
        lambda attempt: with_names(scaled(attempt, 2, "update", tensor="c"), "a", "b", "tower.c")
    )
    assert (wrong.outcome, wrong.lead.tensors) == ("regression", ["tower.c"])


def test_tensors_that_a_release_fuses_are_left_out_only_if_no_weight_is_lost():
    def fused(attempt, elements):
        attempt = with_names(scaled(attempt, 2, "weights", tensor="c"), "a", "b", "fused")
        return replace(attempt, facts=attempt.facts | {"elements": {"a": 100, "b": 100, "fused": elements}})

    assert renamed_on_the_candidate(lambda attempt: fused(attempt, 100)).outcome == "pass"
    assert renamed_on_the_candidate(lambda attempt: fused(attempt, 50)).outcome == "incomplete"


@pytest.mark.parametrize(("factor", "outcome"), [(1.0001, "pass"), (1.001, "fail")])
def test_second_moments_may_inherit_the_rounding_that_adam_magnifies(factor, outcome):
    run = Run(stacks=("baseline",))
    for (stack, task), (attempt,) in list(run.attempts.items()):
        attempt = replace(attempt, traces=attempt.traces | {"second_moment": attempt.traces["gradients"]})
        is_the_cell = task == run.plan.cells[0].id
        run.set(stack, scaled(attempt, factor if is_the_cell else 1, "second_moment"), task=task)
    assert run.cell().outcome == outcome
