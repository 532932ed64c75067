"""Adds what a cell costs to a ruling on whether it is right."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from runner.formatting import listing
from runner.judge import cost_counts, cost_figures
from runner.judge.findings import Subject
from runner.judge.outcomes import CellAttempts, Ruling
from runner.judge.timing import TimingJudge, TimingResult
from runner.judge.verdict import BLOCKING, Finding, Outcome
from runner.plan.cells import Cell
from runner.store.attempt import Attempt

_UNTIMED = "It was not timed, since a stack does not train it rightly."
_OF_A_WRONG_BASELINE = "Its costs cannot be judged, since the stacks train it wrongly in different ways."


@dataclass(frozen=True)
class Costed:
    ruling: Ruling
    timing: TimingResult = field(default_factory=TimingResult)  # its gap stands for the counts too
    notes: list[str] = field(default_factory=list)
    confirmed: bool = False


def add(
    ruling: Ruling, cell: Cell, sides: Mapping[str, CellAttempts], timer: TimingJudge | None, bands: Mapping[str, float]
) -> Costed:
    runs = [_sound(attempts_of_cell) for attempts_of_cell in sides.values()]
    if ruling.outcome in ("skipped", "incomplete") or not cell.scenario.trains:
        return Costed(ruling)
    if not all(runs):
        return Costed(
            ruling, notes=[*[_UNTIMED] * bool(timer), *(cost_counts.remarks(runs[-1][0], None) if runs[-1] else ())]
        )
    if len(runs) == 1:
        timing = timer.alone(cell) if timer else TimingResult()
        ruling = _with(ruling, timing.findings, timing.sometimes, timing.gap, "fail")
        return Costed(ruling, timing, list(cost_counts.remarks(runs[0][0], None)))

    (theirs, *_), ours = runs
    fixed = ruling.outcome == "fixed"
    timing = timer.against_the_baseline(cell, ours[0].stack) if timer and not fixed else TimingResult()
    shown = [cost_counts.compare(Subject(attempt, cell, "the baseline"), theirs, bands) for attempt in ours]
    if fixed or (ruling.outcome in BLOCKING and sides["baseline"].wrong):
        # A baseline that is wrong may be cheap because it leaves work out. That excuses no leak.
        doubtful = not fixed and (timing.findings or any(one.signal == "collectives" for own in shown for one in own))
        shown = [[one for one in own if one.signal != "collectives"] for own in shown]
        timing = replace(timing, findings=[], gap=_OF_A_WRONG_BASELINE if doubtful else timing.gap)
    if lost := cost_counts.only_the_baseline_has(ours[0], theirs):
        timing = replace(timing, gap=timing.gap or f"Only the baseline recorded {listing(lost)}.")
    counted = next(filter(None, shown), [])
    sometimes = not all(shown) and (not timing.findings or timing.sometimes)
    notes = [
        *[_UNTIMED] * bool(timer and fixed),
        *cost_counts.remarks(ours[0], theirs),
        *_of_the_nodes(theirs, ours[0], timing),
    ]
    confirmed = all(shown) and any(attempt.cold for attempt in ours[1:])
    return Costed(
        _with(ruling, [*counted, *timing.findings], sometimes, timing.gap, "regression"), timing, notes, confirmed
    )


def _of_the_nodes(theirs: Attempt, ours: Attempt, timing: TimingResult) -> Iterator[str]:
    before, after = (listing(sorted({facts["hardware"] for facts in one.rank_facts})) for one in (theirs, ours))
    if before != after and not timing.ratios:
        yield f"Its speeds are from different hardware: {before}, then {after}."
    before, after = (listing(cost_figures.transports(one)) or "unknown" for one in (theirs, ours))
    if before != after:
        yield f"The transport changed from {before} to {after}."
    elif ours.rank_facts and after == "unknown":
        yield "NCCL did not say which transport it chose, so a fall back to sockets would not show."


def _sound(attempts_of_cell: CellAttempts) -> list[Attempt]:
    return [one.attempt for one in attempts_of_cell.assessments if one.attempt.status == "ok" and one.usable]


def _with(ruling: Ruling, found: list[Finding], sometimes: bool, gap: str, outcome: Outcome) -> Ruling:
    """What makes a cell wrong leads, and what makes it dear follows."""
    found = [finding.model_copy(update={"blocks": True}) for finding in found]
    if ruling.outcome in BLOCKING:
        return replace(ruling, findings=[*ruling.findings, *found])
    if found:
        return Ruling("flaky" if sometimes else outcome, findings=[*found, *ruling.findings])
    return Ruling("incomplete", gap, ruling.findings) if gap else ruling
