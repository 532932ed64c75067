"""What a reader should know about a cell beside its outcome: its figures, and the limits of its evidence."""

from __future__ import annotations

import numpy as np

from runner.formatting import listing
from runner.judge import cost_figures, findings, measures, timed_runs
from runner.judge.assessment import Assessment
from runner.judge.noise import TINY
from runner.judge.outcomes import CellAttempts
from runner.judge.references import References, skipped_steps
from runner.judge.verdict import StackResult
from runner.plan.cells import Cell, Plan
from runner.store.attempt import Attempt, Evidence

CLIPPING_NEVER_ENGAGED = "Clipping never engaged, so it was not tested. Lower recipe.max_grad_norm to test it."
NO_ROUTER_LOSS = "The model adds no router loss even when its config asks for one, so that was not tested."


def result(attempts: CellAttempts, cell: Cell, plan: Plan, evidence: Evidence) -> StackResult:
    """The figures of one cell on one stack."""
    if attempts.representative is None:
        return StackResult(status="not run", attempts=0)
    attempt = attempts.representative.attempt
    loss = attempt.traces.get("loss") or attempt.measured.traces.get("loss")
    losses = loss.sizes[[0, -1], 0].tolist() if loss else []
    log = attempts.representative.log
    if log and "loss" in log.curves and np.isfinite(losses).all():  # one log may be longer than the other
        losses = log.curves["loss"].difference.observed[[0, -1]].tolist()
    timed = [run for run in timed_runs.all_attempts(evidence, attempt.stack, cell.id) if run.status == "ok"]
    shape = evidence.model_facts(cell.model, cell.task).get("shape", {})
    profiled = timed_runs.profiled(evidence, attempt.stack, cell.id)
    costs = cost_figures.costs(cell, plan, attempt.measured, timed, profiled, shape)
    return StackResult(
        status=attempt.status,
        attempts=len(attempts.assessments),
        first_loss=losses[0] if losses else None,
        last_loss=losses[-1] if losses else None,
        loss_gap=_loss_gap(attempts.representative),
        tokens_per_second=costs.tokens_per_second,
        costs=costs,
        missing=sorted(attempts.representative.missing) if attempt.status == "ok" else [],
    )


def _loss_gap(assessment: Assessment) -> float | None:
    if assessment.log and not assessment.is_probed:
        of_the_log = assessment.log.curves.get("loss")
        return float(np.abs(np.expm1(of_the_log.difference.relative)).max()) if of_the_log else None
    if (loss := assessment.deviations.get("loss")) is None or not loss.observed.steps:
        return None
    return float(np.max(np.abs(loss.observed.sizes - loss.expected.sizes) / np.abs(loss.expected.sizes).clip(min=TINY)))


def bitwise_equal(baseline: CellAttempts, candidate: CellAttempts) -> bool | None:
    """Whether the stacks' losses and final weights are bitwise equal. None where that was not recorded."""
    if baseline.representative is None or candidate.representative is None:
        return None
    old = baseline.representative.attempt.measured
    new = candidate.representative.attempt.measured
    if not old.checksums or not new.checksums or "update" not in old.traces or "update" not in new.traces:
        return None
    same_masters = np.array_equal(old.traces["update"].values, new.traces["update"].values)
    return old.checksums == new.checksums and old.series("loss") == new.series("loss") and same_masters


def notes(cell: Cell, attempts: CellAttempts, references: References) -> list[str]:
    """Sentences on what was assumed, and on what could not be judged."""
    assessment = attempts.representative
    sentences = _about_forking(attempts)
    if assessment is None or assessment.attempt.status != "ok":
        return sentences
    facts = assessment.attempt.facts
    reference = references.reference(assessment.attempt.stack, assessment.reference_key)
    sentences += _about_signals(cell, assessment, reference)
    sentences += facts.get("assumed", [])
    if facts.get("lacks_sdpa"):
        sentences.append("Some or all of the model has no sdpa attention, and so ran with eager attention.")
    sentences += assessment.notes
    sentences += assessment.log.notes if assessment.log and not assessment.is_probed else []
    if facts.get("aborted_at_exit"):
        sentences.append(
            "The command aborted as it exited, which blocks only if the candidate alone always does. "
            "destroy_process_group() prevents it."
        )
    if reference and cell.axes["router_loss"] == "true" and _found_no_router_loss(reference):
        sentences.append(NO_ROUTER_LOSS)
    if reference and reference.note:
        sentences.append(reference.note)
    if reference and cell.axes["clipping"] == "active":
        norms = reference.series("measured_grad_norm").values()
        if norms and max(norms) < cell.max_grad_norm:
            sentences.append(CLIPPING_NEVER_ENGAGED)
    return sentences


def _found_no_router_loss(reference: Attempt) -> bool:
    """Only a run in plain PyTorch can tell, and only if it trained to the end, where it records `unused`."""
    return "unused" in reference.facts and "router_loss" not in reference.facts


def _about_forking(attempts: CellAttempts) -> list[str]:
    wrong = [assessment.attempt for assessment in attempts.assessments if assessment.findings]
    right = [assessment.attempt for assessment in attempts.assessments if assessment.right]
    if wrong and right and not any(attempt.cold for attempt in wrong) and all(attempt.cold for attempt in right):
        return ["It was wrong when forked and right when spawned. isolation=spawn tells whether the fork did it."]
    return []


def _about_signals(cell: Cell, assessment: Assessment, reference: Attempt | None) -> list[str]:
    sentences = []
    if assessment.missing:
        sentences.append(f"Not recorded in full, so not compared in full: {listing(sorted(assessment.missing))}.")
    sentences += [
        f"The {name} probe failed ({why})." for name, why in assessment.attempt.measured.failed_probes.items()
    ]
    unused = reference.facts.get("unused", []) if reference else []
    if unused:
        sentences.append(
            f"No gradient reaches {findings.first_few_names(unused)}, so their updates need only be finite."
        )
    unjudged = assessment.bands["update"].mostly_noise() if "update" in assessment.bands else []
    if noisy := [name for name in unjudged if name not in unused]:
        sentences.append(
            f"The updates of {findings.first_few_names(noisy)} are mostly rounding noise, and cannot be judged."
        )
    if skipped := skipped_steps(cell, assessment.attempt):
        sentences.append(
            f"fp16 overflowed at step {listing(skipped)}; the {assessment.reference_key.kind} skipped the same."
        )
    if cell.lossy:
        widths = {measure.signal: measure.lossy_band for measure in measures.MEASURES.values() if measure.lossy_band}
        stated = listing(f"{width:.0%} on {signal}" for signal, width in widths.items())
        sentences.append(f"Quantisation is lossy, so the bands are at least {stated}.")
    return sentences
