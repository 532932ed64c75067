"""Adds to a command's ruling what only the two stacks' runs of the same cell can show."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from runner.formatting import listing
from runner.judge import outcomes
from runner.judge.assessment import Assessment
from runner.judge.findings import Subject
from runner.judge.outcomes import CellAttempts, Ruling
from runner.judge.probed import records, saved_files, setup
from runner.judge.verdict import BLOCKING, Finding
from runner.plan.cells import Cell, Plan, PlannedCommand
from runner.store.attempt import Attempt

_OF_ARITHMETIC = ("loss", "grad_norm", "gradients", "update", "optimizer")  # signals


def add(ruling: Ruling, plan: Plan, cell: Cell, baseline: CellAttempts, candidate: CellAttempts | None) -> Ruling:
    """Changes of the setup and of the saved files block. A cell whose settings the job ignored is undecided."""
    if plan.command is None or ruling.outcome == "skipped":
        return ruling
    shown = (candidate or baseline).representative
    if plan.command.resume and ruling.outcome == "pass" and shown and not shown.is_probed:
        return Ruling("incomplete", "command.resume cannot be judged without the probes. Mend them, or leave it out.")
    old = next(iter(_with_probes(baseline)), None)
    new = _with_probes(candidate) if candidate else []
    if old and new:
        by_attempt = [_changes(plan, cell, assessment, old) for assessment in new]
        ruling = _with_its_cause(ruling, cell, new[0].attempt, old.attempt)
        found = next((found for found in by_attempt if found), [])
        ruling = outcomes.with_findings(ruling, found, sometimes=not all(by_attempt))
        ruling = replace(ruling, findings=sorted(ruling.findings, key=lambda finding: finding.measure != "setup"))
    if ruling.outcome in (*BLOCKING, "incomplete"):
        return ruling
    for assessment in filter(None, [*new[:1], old]):
        if why := _why_untested(plan, cell, assessment.attempt):
            return Ruling("incomplete", why, ruling.findings)
    return ruling


def notes(command: PlannedCommand, assessment: Assessment, baseline: Attempt | None) -> Iterator[str]:
    """What a finished run of a command really ran, and what of it the probes could not see."""
    attempt = assessment.attempt
    probed = records.of(attempt)
    if probed is None:
        if command.probes and "command_seconds" in attempt.facts:  # a run that was stored without it had no probes
            yield f"It rests on its logs alone. The probes could not read it, since {records.why_none(attempt)}."
        return
    ran = probed.facts["ran"]
    versions = listing([f"{name} {version}" for name, version in ran["libraries"].items()])
    yield f"It ran {setup.describe(ran)}, with {ran['optimizer']}. It loaded {versions}."
    if probed.facts["has_copies"]:
        yield "Each launched rank trained alone, so only the first was judged, and no saved file."
    elif attempt.facts.get("probe_notes", {}).get("ended_by_exit"):
        yield "The script was ended by sys.exit() after its last step, so nothing that it does after training was run."
    else:
        yield from saved_files.notes(attempt)
    if records.trains_again(attempt):
        yield "The command trains more than once. The probes followed only its first training."
    if "model_is_split" in probed.facts:
        yield probed.facts["model_is_split"]
    usual = records.of(baseline)
    if usual and (inputs := records.other_batches(probed, usual)):
        yield f"Its {listing(inputs)} differ from the baseline's, from step {min(inputs.values())}."


def _with_probes(attempts: CellAttempts) -> list[Assessment]:
    return [assessment for assessment in attempts.assessments if records.of(assessment.attempt)]


def _asked(plan: Plan, cell: Cell, attempt: Attempt) -> setup.Setup:
    assert plan.command is not None
    return setup.asked_by(plan.cell_on_stack(attempt.stack, cell), plan.command.uses)


def _changes(plan: Plan, cell: Cell, candidate: Assessment, baseline: Assessment) -> list[Finding]:
    new = candidate.attempt
    old = baseline.attempt
    subject = Subject(new.measured, cell, "the baseline")
    found = setup.changes(subject, old.measured, _asked(plan, cell, new), _asked(plan, cell, old))
    if _was_compared_to_the_end(baseline):
        found += setup.other_length(subject, old.measured)
    has_another_config = plan.cell_on_stack(new.stack, cell).ds_config != cell.ds_config
    if not old.measured.facts["has_copies"]:
        distance = _allowed_distance(candidate)
        found += saved_files.compare(replace(subject, attempt=new), old, distance, has_another_config)
    return found


def _was_compared_to_the_end(assessment: Assessment) -> bool:
    update = assessment.deviations.get("update")
    return update is not None and records.last_step(assessment.attempt.measured) in update.expected.steps


def _allowed_distance(candidate: Assessment) -> float:
    """How far a saved tensor may be from the baseline's: what the bands allow the whole model's updates to be.

    There is no limit where those were not compared to the end, or are findings of their own.
    """
    if not _was_compared_to_the_end(candidate) or records.trains_again(candidate.attempt):
        return sys.float_info.max
    update = candidate.deviations["update"]
    if update.outside:
        return sys.float_info.max
    _, direction = candidate.bands["update"].at(update.expected.steps, update.expected.tensors)
    return float(np.linalg.norm(direction[-1].clip(max=2) * update.expected.sizes[-1]))


def _why_untested(plan: Plan, cell: Cell, attempt: Attempt) -> str | None:
    assert plan.command is not None
    if plan.command.resume and not cell.as_production and "resumed_loss" not in attempt.measured.traces:
        return "command.resume took no step. Have it continue from the checkpoint of step {{resume_step}}."
    return setup.why_untested(attempt.measured, _asked(plan, cell, attempt))


def _with_its_cause(ruling: Ruling, cell: Cell, candidate: Attempt, baseline: Attempt) -> Ruling:
    """Tells a change of the data from one of the arithmetic. Other batches alone do not block: padding can change."""
    blocking = [finding for finding in ruling.findings if finding.blocks]
    if not blocking or blocking[0].signal not in _OF_ARITHMETIC:
        return ruling
    first = blocking[0]
    inputs = records.other_batches(candidate.measured, baseline.measured, with_floats=True)
    earlier = {name: step for name, step in inputs.items() if step <= first.step}
    if earlier and any(finding.signal == "loss" for finding in blocking):
        step = min(earlier.values())
        summary = (
            f"The data or its order changed: the batches differ from the baseline's from step {step}, in "
            f"{listing(earlier)}. That would explain the other findings."
        )
        cause = Subject(candidate, cell, "the baseline").finding("data", "batches", step, summary, blocks=True)
        return replace(ruling, findings=[cause, *ruling.findings])
    if earlier or not records.shared_inputs(candidate.measured, baseline.measured, with_floats=True):
        return ruling
    explained = first.model_copy(
        update={"summary": f"{first.summary} The batches are the same, so the arithmetic changed."}
    )
    return replace(ruling, findings=[explained if finding is first else finding for finding in ruling.findings])
