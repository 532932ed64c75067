"""Adds what a cell costs to a ruling on whether it is right."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from runner.judge import counts, figures
from runner.judge.findings import Subject
from runner.judge.outcomes import Ruling, Standing
from runner.judge.timing import Timer, Timing
from runner.judge.verdict import BLOCKING, Finding, Outcome
from runner.plan.cells import Cell
from runner.prose import listing
from runner.store.attempt import Attempt


@dataclass(frozen=True)
class Costed:
    ruling: Ruling
    timing: Timing = field(default_factory=Timing)
    notes: list[str] = field(default_factory=list)
    confirmed: bool = False


def add(
    ruling: Ruling, cell: Cell, sides: Mapping[str, Standing], timer: Timer | None, bands: Mapping[str, float]
) -> Costed:
    runs = [_sound(standing) for standing in sides.values()]
    if ruling.outcome in ("skipped", "incomplete") or not cell.scenario.trains:
        return Costed(ruling)
    if not all(runs) or ruling.outcome == "fixed":
        # A baseline that is wrong may be quick because it leaves work out.
        untimed = ["It was not timed, since a stack does not train it rightly."] * bool(timer)
        return Costed(ruling, notes=untimed)
    if len(runs) == 1:
        timing = timer.alone(cell) if timer else Timing()
        return Costed(
            _with(ruling, timing.findings, timing.sometimes, timing.gap, "fail"),
            timing,
            list(counts.remarks(runs[0][0], None)),
        )

    (theirs, *_), ours = runs
    timing = timer.against_the_baseline(cell, ours[0].stack) if timer else Timing()
    shown = [counts.compare(Subject(attempt, cell, "the baseline"), theirs, bands) for attempt in ours]
    counted = next(filter(None, shown), [])
    if ruling.outcome in BLOCKING and sides["baseline"].wrong:  # as for a fix
        counted, timing = [], replace(timing, findings=[])
    sometimes = (not counted or not all(shown)) and (not timing.findings or timing.sometimes)
    lost = counts.only_the_baseline_has(ours[0], theirs)
    gap = timing.gap or (f"Only the baseline recorded {listing(lost)}." if lost else "")
    notes = list(counts.remarks(ours[0], theirs))
    hardware = [sorted({seat["hardware"] for seat in one.seats}) for one in (theirs, ours[0])]
    if hardware[0] != hardware[1] and not timing.ratios:
        notes.append(f"Its speeds are from different hardware: {listing(hardware[0])}, then {listing(hardware[1])}.")
    before, after = (listing(figures.transports(one)) or "unknown" for one in (theirs, ours[0]))
    if before != after:
        notes.append(f"The transport changed from {before} to {after}.")
    confirmed = all(shown) and any(attempt.cold for attempt in ours[1:])
    return Costed(_with(ruling, [*counted, *timing.findings], sometimes, gap, "regression"), timing, notes, confirmed)


def _sound(standing: Standing) -> list[Attempt]:
    return [one.attempt for one in standing.assessments if one.attempt.status == "ok" and one.usable]


def _with(ruling: Ruling, found: list[Finding], sometimes: bool, gap: str, outcome: Outcome) -> Ruling:
    """What makes a cell wrong leads, and what makes it dear follows."""
    found = [finding.model_copy(update={"blocks": True}) for finding in found]
    if ruling.outcome in BLOCKING:
        return replace(ruling, findings=[*ruling.findings, *found])
    if found:
        return Ruling("flaky" if sometimes else outcome, findings=[*found, *ruling.findings])
    return Ruling("incomplete", gap, ruling.findings) if gap else ruling
