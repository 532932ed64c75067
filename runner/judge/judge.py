"""A whole run's verdict."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic import Field

from runner.config.record import Record
from runner.judge import cell_notes, costs, groups, known_issues, outcomes, reruns
from runner.judge.assess import Assessor
from runner.judge.known_issues import KnownIssue
from runner.judge.outcomes import CellAttempts, Ruling
from runner.judge.references import References
from runner.judge.timing import TimingJudge
from runner.judge.untested import Coverage
from runner.judge.verdict import BLOCKING, CellVerdict, Verdict, qualified
from runner.plan.cells import Cell, Plan
from runner.protocol.version import FORMAT
from runner.store.attempt import Evidence
from runner.store.manifest import Manifest

_CONTROL_ALONE = "It is the control, and with one stack there is nothing to compare it with. Name a candidate."


class Criteria(Record):
    """The user's part in a verdict. It can change without anything being run again."""

    format: int = FORMAT
    bands: dict[str, float] = Field(default_factory=dict)
    waivers: list[KnownIssue] = Field(default_factory=list)
    repeats: int | None = None  # the most pairs of timed runs for one cell


def judge(manifest: Manifest, evidence: Evidence, criteria: Criteria, issues: Sequence[KnownIssue]) -> Verdict:
    plan = manifest.plan
    assessor = Assessor(
        References(evidence, [stack.name for stack in manifest.stacks], plan), plan.steps, criteria.bands
    )
    comparisons = len(plan.runnable()) * len(manifest.candidates)
    timer = TimingJudge(evidence, comparisons, criteria.repeats, criteria.bands) if plan.timed else None
    cells, crashed_on_both = list[CellVerdict](), dict[int, dict[str, CellAttempts]]()
    for cell in plan.cells:
        attempts_of_cells = {
            stack.name: CellAttempts([assessor.of_cell(cell, attempt) for attempt in evidence.of(stack.name, cell.id)])
            for stack in manifest.stacks
        }
        for candidate in manifest.candidates:
            sides = {"baseline": manifest.baseline} | ({"candidate": candidate} if len(attempts_of_cells) > 1 else {})
            attempts_of_cell = {side: attempts_of_cells[stack.name] for side, stack in sides.items()}
            blind = _judge_cell(cell, candidate.label, attempts_of_cell, assessor, timer, plan, evidence)
            blind = reruns.abort_at_exit(blind, attempts_of_cell, assessor.references.repeats_of(cell))
            versions = {side: stack.versions for side, stack in sides.items()}
            ruled = known_issues.apply(blind, versions, issues, criteria.waivers)
            if ruled.reason == outcomes.CRASH_ON_BOTH:
                crashed_on_both[len(cells)] = attempts_of_cell
            # A slowdown that blocks settles the cell, so its other ratios are not worth more runs.
            settled = ruled.outcome in BLOCKING and any(ratio.answer == "worse" for ratio in ruled.ratios)
            cells.append(ruled.model_copy(update={"pairs_wanted": 0}) if settled else ruled)
    passing = {cell.candidate for cell in cells if cell.outcome in ("pass", "fixed")}
    for index, attempts_of_cell in crashed_on_both.items():
        cells[index] = reruns.shared_crash(cells[index], attempts_of_cell, cells[index].candidate in passing)
    return _conclude(manifest, evidence, cells, criteria, issues)


def _conclude(
    manifest: Manifest, evidence: Evidence, cells: list[CellVerdict], criteria: Criteria, issues: Sequence[KnownIssue]
) -> Verdict:
    untested, unused_changes, unchecked_issues = [], {}, []
    for candidate in manifest.candidates:
        own = [cell for cell in cells if cell.candidate == candidate.label]
        coverage = Coverage(manifest, evidence, candidate, own)
        untested += [known_issues.accept(gap, candidate.versions, criteria.waivers) for gap in coverage.untested()]
        unused_changes[candidate.label] = coverage.unused_changes()
        unchecked_issues += known_issues.unchecked(issues, manifest.baseline, candidate, own)
    return Verdict(
        qualified=qualified(cells, untested),
        cells=cells,
        skipped=manifest.plan.skipped,
        groups=groups.gather(cells, {cell.id: cell for cell in manifest.plan.cells}),
        bands=criteria.bands,
        stale_waivers=known_issues.stale(criteria.waivers, cells, [stack.versions for stack in manifest.candidates]),
        untested=untested,
        unused_changes=unused_changes,
        unchecked_issues=unchecked_issues,
    )


def unfinished(verdict: Verdict, plan: Plan, left: str) -> Verdict:
    """Such a run never qualifies, even where what it lacks, such as a stack's survey, is no one cell's."""
    if verdict.qualified:
        undecided = {"outcome": "incomplete", "reason": f"The run is unfinished: {left}"}
        cells = [cell if cell.outcome == "skipped" else cell.model_copy(update=undecided) for cell in verdict.cells]
        regrouped = groups.gather(cells, {cell.id: cell for cell in plan.cells})
        verdict = verdict.model_copy(update={"qualified": None, "cells": cells, "groups": regrouped})
    return verdict.model_copy(update={"unfinished": left})


def _judge_cell(
    cell: Cell,
    label: str,
    sides: dict[str, CellAttempts],
    assessor: Assessor,
    timer: TimingJudge | None,
    plan: Plan,
    evidence: Evidence,
) -> CellVerdict:
    baseline, candidate = sides["baseline"], sides.get("candidate")
    judged = candidate or baseline
    if cell.cannot_run:
        ruling = Ruling("skipped", f"It cannot run here: {cell.cannot_run}.")
    elif candidate:
        ruling = outcomes.rule(cell, baseline, candidate, assessor)
    else:
        ruling = outcomes.rule_alone(baseline)
        by_control = baseline.representative is not None and baseline.representative.target.kind == "control"
        if ruling.outcome == "pass" and by_control and plan.controls[cell.reference_group].id == cell.id:
            ruling = Ruling("skipped", _CONTROL_ALONE)
    costed = costs.add(ruling, cell, sides, timer, assessor.user_bands)
    ruling = costed.ruling
    reused = baseline.representative and baseline.representative.attempt.reused_from
    notes = [f"The baseline's result is reused from the run of {reused}, without its times."] * bool(reused)
    wrong = [one.attempt for one in judged.assessments if one.findings or one.attempt.status == "unsupported"]
    return CellVerdict(
        id=cell.id,
        candidate=label,
        axes=cell.relevant_axes,
        outcome=ruling.outcome,
        reason=ruling.reason,
        findings=ruling.findings,
        notes=[*cell_notes.notes(cell, judged, assessor.references), *costed.notes, *notes],
        stacks={
            side: cell_notes.result(attempts_of_cell, cell, plan, evidence) for side, attempts_of_cell in sides.items()
        },
        bitwise_equal=cell_notes.bitwise_equal(baseline, candidate) if candidate else None,
        confirmed=costed.confirmed or (judged.right is None and any(attempt.cold for attempt in wrong[1:])),
        ratios=costed.timing.ratios,
        timing_gap=costed.timing.gap,
        pairs_wanted=costed.timing.pairs_wanted,
    )
