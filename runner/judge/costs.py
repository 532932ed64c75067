"""Adds a cell's time, memory and communication to the ruling on whether its results are right."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from runner.formatting import listing
from runner.judge import cost_counts, cost_figures
from runner.judge.findings import Subject
from runner.judge.outcomes import CellAttempts, Ruling, with_findings
from runner.judge.timing import TimingJudge, TimingResult
from runner.judge.verdict import BLOCKING
from runner.plan.cells import Cell
from runner.store.attempt import Attempt

_UNTIMED = "It was not timed, since a stack does not train it rightly."
_OF_A_WRONG_BASELINE = "Its costs cannot be judged, since the stacks train it wrongly in different ways."


@dataclass(frozen=True)
class RulingWithCosts:
    """The ruling on a cell once its costs are judged too."""

    ruling: Ruling
    timing: TimingResult = field(default_factory=TimingResult)  # its gap stands for the counted costs too
    notes: list[str] = field(default_factory=list)
    confirmed: bool = False  # a counted cost was too high again in spawned processes


def add(
    ruling: Ruling, cell: Cell, sides: Mapping[str, CellAttempts], timer: TimingJudge | None, bands: Mapping[str, float]
) -> RulingWithCosts:
    """`sides` has the baseline's attempts, and the candidate's if there is one. `timer` is None without timing."""
    if ruling.outcome in ("skipped", "incomplete") or not cell.has_costs:
        return RulingWithCosts(ruling)
    usable = {side: _usable_attempts(attempts) for side, attempts in sides.items()}
    judged = usable.get("candidate", usable["baseline"])
    if not all(usable.values()):
        notes = [_UNTIMED] if timer else []
        if judged:
            notes += cost_counts.notes(judged[0], None)
        return RulingWithCosts(ruling, notes=notes)
    if "candidate" not in sides:
        timing = timer.alone(cell) if timer else TimingResult()
        ruling = with_findings(ruling, timing.findings, timing.sometimes, timing.gap, "fail")
        return RulingWithCosts(ruling, timing, list(cost_counts.notes(judged[0], None)))
    baseline_is_wrong = sides["baseline"].wrong is not None
    return _against_the_baseline(ruling, cell, usable["baseline"][0], judged, baseline_is_wrong, timer, bands)


def _against_the_baseline(
    ruling: Ruling,
    cell: Cell,
    baseline: Attempt,
    candidates: list[Attempt],
    baseline_is_wrong: bool,
    timer: TimingJudge | None,
    bands: Mapping[str, float],
) -> RulingWithCosts:
    is_fixed = ruling.outcome == "fixed"
    first = candidates[0]
    timing = timer.against_the_baseline(cell, first.stack) if timer and not is_fixed else TimingResult()
    by_attempt = [
        cost_counts.compare(Subject(attempt, cell, "the baseline"), baseline, bands) for attempt in candidates
    ]

    if is_fixed or (ruling.outcome in BLOCKING and baseline_is_wrong):
        # A baseline that is wrong may be cheap because it leaves work out. That excuses no leak.
        communicates_more = any(finding.signal == "collectives" for found in by_attempt for finding in found)
        if not is_fixed and (timing.findings or communicates_more):
            timing = replace(timing, gap=_OF_A_WRONG_BASELINE)
        timing = replace(timing, findings=[], growth=[])
        by_attempt = [[finding for finding in found if finding.signal != "collectives"] for found in by_attempt]
    if missing := cost_counts.only_the_baseline_has(first, baseline):
        timing = replace(timing, gap=timing.gap or f"Only the baseline recorded {listing(missing)}.")

    counted = next((found for found in by_attempt if found), [])
    in_every_attempt = all(by_attempt)
    sometimes = not in_every_attempt and (not timing.findings or timing.sometimes)
    notes = [_UNTIMED] if timer and is_fixed else []
    notes += [*timing.notes, *cost_counts.notes(first, baseline), *_notes_on_the_nodes(baseline, first, timing)]
    return RulingWithCosts(
        with_findings(ruling, [*counted, *timing.findings], sometimes, timing.gap, "regression"),
        timing,
        notes,
        confirmed=in_every_attempt and any(attempt.cold for attempt in candidates[1:]),
    )


def _notes_on_the_nodes(baseline: Attempt, candidate: Attempt, timing: TimingResult) -> Iterator[str]:
    if _hardware(baseline) != _hardware(candidate) and not timing.ratios:
        yield f"Its speeds are from different hardware: {_hardware(baseline)}, then {_hardware(candidate)}."
    if _transport(baseline) != _transport(candidate):
        yield f"The transport changed from {_transport(baseline)} to {_transport(candidate)}."
    elif candidate.rank_facts and _transport(candidate) == "unknown":
        yield "NCCL did not say which transport it chose, so a fall back to sockets would not show."


def _hardware(attempt: Attempt) -> str:
    return listing(sorted({facts["hardware"] for facts in attempt.rank_facts}))


def _transport(attempt: Attempt) -> str:
    return listing(cost_figures.transports(attempt)) or "unknown"


def _usable_attempts(attempts: CellAttempts) -> list[Attempt]:
    finished = [assessment for assessment in attempts.assessments if assessment.attempt.status == "ok"]
    return [assessment.attempt.measured for assessment in finished if assessment.usable]
