"""Blocks a command that is grossly slower or larger than every run of the baseline, even where timing is off."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from runner.formatting import count, size
from runner.judge.findings import Subject
from runner.judge.logs.costs import COSTS as LOGGED_COSTS
from runner.judge.verdict import BLOCKING, CellVerdict, Finding
from runner.plan.cells import Cell
from runner.store.attempt import Attempt

_RUNS_NEEDED = 3  # of the cell on each stack
_WARM_UP_STEPS = 2
_FEWEST_STEPS = 3
_MIB = 2**20
_PENDING = "It looks much slower or larger than the baseline. Further runs of both must show if that was chance."


def _step_time(attempt: Attempt) -> float | None:
    """The median, which evaluations and checkpoints do not move."""
    times = list(attempt.measured.series("step_time").values())[_WARM_UP_STEPS:]
    return statistics.median(times) if len(times) >= _FEWEST_STEPS else None


def _peak(measure: str) -> Callable[[Attempt], float | None]:
    return lambda attempt: max(attempt.measured.series(measure).values(), default=None)


def _seconds(value: float) -> str:
    return f"{value:.3g} s" if value < 1000 else f"{value:,.0f} s"


@dataclass(frozen=True)
class _Cost:
    signal: str
    measure: str
    title: str
    of: Callable[[Attempt], float | None]
    share: float  # it must be so much above the baseline's highest
    least: float  # and by this much, in its own unit
    show: Callable[[float], str]


_COSTS = (
    _Cost("step_time", "step_time", "A step takes", _step_time, 0.5, 0.002, _seconds),
    _Cost(
        "step_time",
        "command_seconds",
        "The whole command takes",
        lambda run: run.facts.get("command_seconds"),
        1.0,
        3.0,
        _seconds,
    ),
    _Cost("memory", "peak_device_bytes", "Its GPU memory peaks at", _peak("peak_device_bytes"), 0.1, 64 * _MIB, size),
    _Cost(
        "memory", "peak_private_bytes", "Its host memory peaks at", _peak("peak_private_bytes"), 0.25, 200 * _MIB, size
    ),
)


def add(
    verdict: CellVerdict,
    cell: Cell,
    runs: Mapping[str, Sequence[Attempt]],
    baseline_repeats: Sequence[Attempt],
    bands: Mapping[str, float],
    with_times: bool,
) -> CellVerdict:
    """`runs` has each side's ended runs of the cell. Load can slow any run, so it first asks for more.

    They are taken in turn, one at a time. To pass for a slowdown, load would have to come and go with the stacks.
    """
    if verdict.outcome in ("incomplete", "skipped") or "candidate" not in runs:
        return verdict
    costs = [cost for cost in _COSTS if with_times or cost.signal != "step_time"]
    candidates = [run for run in runs["candidate"] if run.status == "ok"]
    baselines = [run for run in (*runs["baseline"], *baseline_repeats) if run.status == "ok"]
    found = list(_findings(costs, cell, candidates, baselines, bands))
    logs_a_higher_cost = bool(verdict.ran) and any(finding.measure in LOGGED_COSTS for finding in verdict.findings)
    if not found and not logs_a_higher_cost:
        return verdict
    blocks = verdict.outcome in BLOCKING
    next_side = min(("candidate", "baseline"), key=lambda side: len(runs[side]))
    if len(runs[next_side]) < _RUNS_NEEDED:
        undecided = {} if blocks else {"outcome": "incomplete", "reason": _PENDING}
        return verdict.model_copy(update={"reruns_wanted": [next_side], **undecided})
    if blocks:
        return verdict.model_copy(update={"findings": [*verdict.findings, *found]})
    regression = {"outcome": "regression", "reason": "", "findings": [*found, *verdict.findings], "confirmed": True}
    return verdict.model_copy(update=regression)


def _findings(
    costs: list[_Cost],
    cell: Cell,
    candidates: Sequence[Attempt],
    baselines: Sequence[Attempt],
    bands: Mapping[str, float],
) -> Iterator[Finding]:
    for cost in costs:
        observed = [value for run in candidates if (value := cost.of(run))]
        usual = [value for run in baselines if (value := cost.of(run))]
        if not observed or not usual:
            continue
        share = max(cost.share, bands.get(cost.signal, 0.0))
        if min(observed) > max(usual) * (1 + share) and min(observed) > max(usual) + cost.least:
            expected = statistics.median(usual)
            summary = (
                f"{cost.title} {cost.show(min(observed))} or more in {count(len(observed), 'run')}, "
                f"{min(observed) / expected:.1f}x the baseline's {cost.show(expected)}. None of the baseline's "
                f"{count(len(usual), 'run')} is above {cost.show(max(usual))}."
            )
            subject = Subject(candidates[-1], cell, "the baseline")
            yield subject.finding(
                cost.signal, cost.measure, 1, summary, observed=min(observed), expected=expected, blocks=True
            )
