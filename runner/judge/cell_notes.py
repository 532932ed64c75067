"""What a reader should know about a cell beside its outcome: its figures, and the limits of its evidence."""

from __future__ import annotations

import numpy as np

from runner.formatting import listing
from runner.judge import cost_figures, findings, measures, timed_runs
from runner.judge.assess import Assessment
from runner.judge.noise import TINY
from runner.judge.outcomes import CellAttempts
from runner.judge.references import References, skipped_steps
from runner.judge.verdict import StackResult
from runner.plan.cells import Cell, Plan
from runner.store.attempt import Attempt, Evidence
from runner.store.folder import weights_folder

CLIPPING_NEVER_ENGAGED = "Clipping never engaged, so it was not tested. Lower recipe.max_grad_norm to test it."


def result(attempts_of_cell: CellAttempts, cell: Cell, plan: Plan, evidence: Evidence) -> StackResult:
    if attempts_of_cell.representative is None:
        return StackResult(status="not run", attempts=0)
    attempt = attempts_of_cell.representative.attempt
    losses = list(attempt.series("loss").values())
    timed = [run for run in timed_runs.every(evidence, attempt.stack, cell.id) if run.status == "ok"]
    shape = evidence.inputs.get(weights_folder(cell.model), {}).get("shape", {})
    costs = cost_figures.costs(cell, plan, attempt, timed, shape)
    return StackResult(
        status=attempt.status,
        attempts=len(attempts_of_cell.assessments),
        first_loss=losses[0] if losses else None,
        last_loss=losses[-1] if losses else None,
        loss_gap=_loss_gap(attempts_of_cell.representative),
        tokens_per_second=costs.tokens_per_second,
        costs=costs,
        missing=sorted(attempts_of_cell.representative.missing) if attempt.status == "ok" else [],
    )


def _loss_gap(representative: Assessment) -> float | None:
    if (loss := representative.deviations.get("loss")) is None or not loss.observed.steps:
        return None
    return float(np.max(np.abs(loss.observed.sizes - loss.expected.sizes) / np.abs(loss.expected.sizes).clip(min=TINY)))


def bitwise_equal(baseline: CellAttempts, candidate: CellAttempts) -> bool | None:
    if baseline.representative is None or candidate.representative is None:
        return None
    one, other = baseline.representative.attempt, candidate.representative.attempt
    if not one.checksums or not other.checksums or "update" not in one.traces or "update" not in other.traces:
        return None
    same_masters = np.array_equal(one.traces["update"].values, other.traces["update"].values)
    return one.checksums == other.checksums and one.series("loss") == other.series("loss") and same_masters


def notes(cell: Cell, attempts_of_cell: CellAttempts, references: References) -> list[str]:
    representative = attempts_of_cell.representative
    if representative is None or representative.attempt.status != "ok":
        return _about_attempts(attempts_of_cell)
    reference = references.reference(representative.attempt.stack, representative.target)
    said = [*_about_attempts(attempts_of_cell), *_about_signals(cell, representative, reference)]
    said += representative.attempt.facts.get("assumed", [])
    said += filter(None, [references.bands(representative.target).note])
    if representative.attempt.facts.get("aborted_at_exit"):
        said.append(
            "The command aborted as it exited, which blocks only if the candidate alone always does. "
            "destroy_process_group() prevents it."
        )
    if (
        representative.attempt.facts.get("logged")
        and "grad_norm" not in representative.compared
        and not representative.gap
    ):
        said.append("No gradient norm was compared. Many faults hardly move the loss.")
    if reference:
        said += [reference.note] * bool(reference.note)
        clip = cell.max_grad_norm
        if (
            cell.axes["clipping"] == "active"
            and max(reference.series("measured_grad_norm").values(), default=clip) < clip
        ):
            said.append(CLIPPING_NEVER_ENGAGED)
    return said


def _about_attempts(attempts_of_cell: CellAttempts) -> list[str]:
    wrong = [one.attempt for one in attempts_of_cell.assessments if one.findings]
    right = [one.attempt for one in attempts_of_cell.assessments if one.right]
    if wrong and right and not any(one.cold for one in wrong) and all(one.cold for one in right):
        return ["It was wrong when forked and right from a cold start. isolation=spawn tells whether the fork did it."]
    return []


def _about_signals(cell: Cell, representative: Assessment, reference: Attempt | None) -> list[str]:
    said = []
    if representative.missing:
        said.append(f"Not recorded in full, so not compared in full: {listing(sorted(representative.missing))}.")
    said += [f"The {name} probe failed ({why})." for name, why in representative.attempt.failed_probes.items()]
    unused = reference.facts.get("unused", []) if reference else []
    if unused:
        said.append(f"No gradient reaches {findings.some(unused)}, so their updates need only be finite.")
    unjudged = representative.bands["update"].mostly_noise() if "update" in representative.bands else []
    if noisy := [name for name in unjudged if name not in unused]:
        said.append(f"The updates of {findings.some(noisy)} are mostly rounding noise, and cannot be judged.")
    if skipped := skipped_steps(cell, representative.attempt):
        said.append(f"fp16 overflowed at step {listing(skipped)}; the {representative.target.kind} skipped the same.")
    if cell.lossy:
        widths = {one.signal: one.lossy_band for one in measures.MEASURES.values() if one.lossy_band}
        stated = listing(f"{width:.0%} on {signal}" for signal, width in widths.items())
        said.append(f"Quantisation is lossy, so the bands are at least {stated}.")
    return said
