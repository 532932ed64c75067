"""Completes a logged cell's verdict: its costs against the baseline's, and the lists of its series."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from runner.formatting import listing, percent
from runner.judge.findings import Subject
from runner.judge.logs import costs
from runner.judge.logs.comparison import LogComparison
from runner.judge.verdict import Finding, SeriesResult
from runner.plan.cells import Cell
from runner.store.attempt import Attempt

_NAMES_IN_A_NOTE = 12


@dataclass(frozen=True)
class CellSeries:
    """What was made of each series that a cell logged."""

    judged: list[SeriesResult] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)
    cost_findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    confirmed: bool = False  # a cost was too high again in fresh processes


def of(
    cell: Cell,
    log: LogComparison | None,
    candidates: Sequence[Attempt],
    baselines: Sequence[Attempt],
    bands: Mapping[str, float],
    with_times: bool,
) -> CellSeries:
    """`candidates` and `baselines` are each side's runs that left a log. `log` is the comparison that is shown."""
    runs = [*candidates, *baselines]
    hardware = {facts["hardware"] for run in runs for facts in run.rank_facts}
    with_times = with_times and len(hardware) <= 1 and not any(run.reused_from for run in runs)
    subjects = [Subject(attempt, cell, "the baseline") for attempt in candidates]
    of_costs, findings, notes = costs.compare(subjects, baselines, bands, with_times)
    judged = [*(log.series() if log else []), *of_costs]

    judged_measures = {result.measure for result in judged} | {"loss"}
    unjudged = []
    for run in runs:
        logged_as = run.facts.get("logged_as", {})
        unjudged += [name for measure, name in logged_as.items() if measure not in judged_measures]
        unjudged += run.facts.get("unjudged", [])
    unjudged = list(dict.fromkeys(unjudged)) if log and log.curves else []
    notes += [*_about_thresholds(of_costs, bands), *_about_the_rest(unjudged)]
    confirmed = bool(findings) and any(attempt.cold for attempt in candidates[1:])
    return CellSeries(judged, unjudged, findings, notes, confirmed)


def _about_thresholds(results: list[SeriesResult], bands: Mapping[str, float]) -> list[str]:
    signals = [signal for signal in costs.THRESHOLDS if any(result.signal == signal for result in results)]
    if not signals:
        return []
    thresholds = []
    for signal in signals:
        threshold = percent(bands.get(signal, costs.THRESHOLDS[signal]))
        thresholds.append(f"{threshold} more {'memory' if signal == 'memory' else 'time'} (bands.{signal})")
    return [
        f"Single runs may have had other machines or loads, so costs block only beyond {listing(thresholds, 'or')}."
    ]


def _about_the_rest(names: list[str]) -> list[str]:
    if not names:
        return []
    shown = [name[:60] for name in names[:_NAMES_IN_A_NOTE]]
    if len(names) > len(shown):
        shown.append(f"{len(names) - len(shown):,} more, which verdict.json lists")
    return [f"Logged, and not judged: {listing(shown)}."]
