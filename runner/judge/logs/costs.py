"""Judges the speed and the memory that two runs have logged."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from runner.formatting import percent, size
from runner.judge.findings import Subject
from runner.judge.logs.difference import Steps, shared_points
from runner.judge.verdict import Finding, SeriesResult
from runner.store.attempt import Array, Attempt

# Two single runs may have had other machines, or other neighbours on them.
THRESHOLDS = {"step_time": 0.2, "memory": 0.1}

_WARM_UP = 0.2  # the share of the points
_FEWEST_OF_WARM_UP = 2
_FEWEST_POINTS = 3
_PAUSE = 1.5  # a step of the baseline that takes this many times its median has done something else too
_TRIMMED = 0.1  # the share of the steps that is left out at each extreme of the ratio
_STANDARD_ERRORS = 3.0
_PEAK = 0.95  # the quantile that stands for it, so that a checkpoint does not
_START_UP_S = 60.0  # what loading and compiling can add to a whole run


class Cost(NamedTuple):
    """What a logged series says of a run's cost."""

    title: str
    kind: Literal["time", "rate", "memory", "whole run"]

    @property
    def signal(self) -> str:
        """Its name in findings, `bands.*` and waivers."""
        return "memory" if self.kind == "memory" else "step_time"


COSTS = {
    "logged_step_time": Cost("Step time", "time"),
    "logged_tokens_per_second": Cost("Tokens a second", "rate"),
    "logged_tokens_per_device": Cost("Tokens a second a device", "rate"),
    "logged_samples_per_second": Cost("Samples a second", "rate"),
    "logged_steps_per_second": Cost("Steps a second", "rate"),
    "logged_throughput": Cost("Throughput", "rate"),
    "logged_run_time": Cost("Time of the whole run", "whole run"),
    "logged_peak_memory": Cost("Peak memory", "memory"),
    "logged_reserved_memory": Cost("Peak reserved memory", "memory"),
    "logged_memory": Cost("Memory", "memory"),
}


@dataclass(frozen=True)
class _Measured:
    """One run against another. A ratio above 1 is slower, or more memory."""

    observed: float
    expected: float
    ratio: float
    error: float  # of the ratio's logarithm
    points: int
    first_step: int
    with_stalls: float = 0.0  # the ratio before its extremes were left out


def compare(
    subjects: Sequence[Subject], baselines: Sequence[Attempt], bands: Mapping[str, float], with_times: bool
) -> tuple[list[SeriesResult], list[Finding], list[str]]:
    """The figures, findings and notes. A cost blocks only if every run of each side shows it."""
    results = []
    findings = []
    notes = []
    for name, cost in COSTS.items():
        if cost.signal == "step_time" and not with_times:
            continue
        pairs = [(subject, _measure(name, subject.attempt, baseline)) for subject in subjects for baseline in baselines]
        measured = [(subject, figures) for subject, figures in pairs if figures]
        if not measured:
            continue
        subject, figures = min(measured, key=lambda pair: pair[1].ratio)
        threshold = bands.get(cost.signal, THRESHOLDS[cost.signal])
        limit = (1 + threshold) * math.exp(figures.error)
        answer: Literal["worse", "better", "no worse"] = "no worse"
        if figures.ratio > limit:
            answer = "worse"
            findings.append(_finding(subject, name, figures, threshold))
        elif figures.with_stalls > limit:
            notes.append(
                f"A few steps are much slower than the baseline's, and are left out as checkpoints would be. With "
                f"them, it takes {percent(figures.with_stalls - 1)} more time."
            )
        elif figures.ratio < 1 / limit:
            answer = "better"
        results.append(
            SeriesResult(
                signal=cost.signal,
                measure=name,
                title=cost.title,
                points=figures.points,
                difference=figures.observed / figures.expected - 1,
                smallest_visible=1 - 1 / limit if cost.kind == "rate" else limit - 1,
                answer=answer,
            )
        )
    return results, findings, notes[:1]


def _measure(name: str, attempt: Attempt, baseline: Attempt) -> _Measured | None:
    if name not in attempt.traces or name not in baseline.traces or not _have_one_unit(name, attempt, baseline):
        return None
    steps, observed, expected = shared_points(attempt.traces[name], baseline.traces[name])
    was_measured = (observed > 0) & (expected > 0) & np.isfinite(observed) & np.isfinite(expected)
    steps, observed, expected = steps[was_measured], observed[was_measured], expected[was_measured]
    if not len(steps):
        return None
    kind = COSTS[name].kind
    if kind == "whole run":
        return _of_the_whole_run(float(observed[-1]), float(expected[-1]), int(steps[-1]), attempt, baseline)
    steady = _is_steady(steps, attempt, baseline)
    if kind == "memory":
        kept = steady if steady.any() else np.ones_like(steady)  # Megatron prints it only at its first steps
        peak, usual_peak = (float(np.quantile(values[kept], _PEAK, method="higher")) for values in (observed, expected))
        return _Measured(peak, usual_peak, peak / usual_peak, 0.0, int(kept.sum()), int(steps[kept][0]))
    if steady.sum() < _FEWEST_POINTS:
        return None
    if kind == "time":
        return _of_step_times(steps[steady], observed[steady], expected[steady])
    times = _of_step_times(steps[steady], 1 / observed[steady], 1 / expected[steady])
    return replace(times, observed=1 / times.observed, expected=1 / times.expected)


def _have_one_unit(name: str, attempt: Attempt, baseline: Attempt) -> bool:
    """Either both names give the unit, or both logs use one name."""
    runs = (attempt, baseline)
    names = {run.facts["logged_as"][name].lower().removeprefix("train/") for run in runs}
    return len(names) == 1 or not any(name in run.facts["no_unit"] for run in runs)


def _is_steady(steps: Steps, attempt: Attempt, baseline: Attempt) -> np.ndarray:
    """The points after warm-up, without those at or just after an evaluation, unless that leaves too few."""
    after_warm_up = np.arange(len(steps)) >= max(_FEWEST_OF_WARM_UP, int(_WARM_UP * len(steps)))
    near_an_evaluation = np.zeros(len(steps) + 1, dtype=bool)
    for run in (attempt, baseline):
        for name, trace in run.traces.items():
            if name.startswith("eval_loss"):
                near_an_evaluation[np.searchsorted(steps, trace.step_array, side="left")] = True
                near_an_evaluation[np.searchsorted(steps, trace.step_array, side="right")] = True
    steady: np.ndarray = after_warm_up & ~near_an_evaluation[:-1]
    return steady if steady.sum() >= _FEWEST_POINTS else after_warm_up


def _of_step_times(steps: Steps, observed: Array, expected: Array) -> _Measured:
    """Logs do not mark checkpoints. They show as pauses of the baseline, or among the most extreme ratios."""
    kept = np.flatnonzero(expected <= _PAUSE * np.median(expected))
    with_stalls = float(observed[kept].sum() / expected[kept].sum())
    ratios = np.log(observed[kept] / expected[kept])
    low, high = np.quantile(ratios, _TRIMMED, method="higher"), np.quantile(ratios, 1 - _TRIMMED, method="lower")
    if low <= high:
        kept = kept[(ratios >= low) & (ratios <= high)]
    time, usual_time = float(observed[kept].mean()), float(expected[kept].mean())
    error = _STANDARD_ERRORS * float(ratios.clip(low, high).std()) / math.sqrt(len(ratios))
    return _Measured(time, usual_time, time / usual_time, error, len(kept), int(steps[0]), with_stalls)


def _of_the_whole_run(
    seconds: float, usual_seconds: float, step: int, attempt: Attempt, baseline: Attempt
) -> _Measured | None:
    """Trainer logs no other time. Warm-up cannot be left out of it, so a minute is allowed for that."""
    if attempt.traces["loss"].steps[-1] != baseline.traces["loss"].steps[-1]:
        return None
    return _Measured(seconds, usual_seconds, seconds / usual_seconds, math.log1p(_START_UP_S / usual_seconds), 1, step)


def _finding(subject: Subject, name: str, figures: _Measured, threshold: float) -> Finding:
    cost = COSTS[name]
    has_a_unit = name not in subject.attempt.facts["no_unit"]
    observed, expected = (_with_its_unit(value, cost, has_a_unit) for value in (figures.observed, figures.expected))
    change = figures.observed / figures.expected - 1
    what = "more memory" if cost.kind == "memory" else "more time"
    summary = (
        f"{cost.title} is {percent(abs(change))} {'above' if change > 0 else 'below'} {subject.against} ({observed}, "
        f"expected {expected}), where the threshold is {percent(threshold)} {what}. If the machines differed, raise "
        f"bands.{cost.signal}."
    )
    return subject.finding(
        cost.signal, name, figures.first_step, summary, observed=figures.observed, expected=figures.expected
    )


def _with_its_unit(value: float, cost: Cost, has_a_unit: bool) -> str:
    if has_a_unit and cost.kind == "memory":
        return size(value)
    figure = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{figure} s" if has_a_unit and cost.kind != "rate" else figure
