"""The finding for a logged curve that has left the one that it is held to."""

from __future__ import annotations

import math

import numpy as np

from runner.formatting import count, percent
from runner.judge import deviation_findings, measures
from runner.judge.deviation import Deviation
from runner.judge.findings import Subject
from runner.judge.logs import curve, first_points
from runner.judge.logs.curve import CurveResult, Departure
from runner.judge.logs.learning_rate import RateResult
from runner.judge.logs.windows import Window
from runner.judge.verdict import Finding, Shape
from runner.store.attempt import SCALAR, Array, Trace

_WIDEST = 30.0  # as a logarithm. A band can be all but infinite where the expected value is 0


def of_a_curve(subject: Subject, name: str, result: CurveResult, departure: Departure, loss_agrees: bool) -> Finding:
    """Its step is the one at which the runs part."""
    measure = measures.built_in(name)
    if departure.kind == "early":
        return deviation_findings.describe(subject, name, measure, _as_a_deviation(result), loss_agrees)

    difference = result.difference
    window = departure.window
    step = int(difference.steps[departure.point])
    shape, what = _what_it_does(subject, result, departure)
    summary = f"{measures.title(name, measure)} {what}"
    if loss_agrees and measure.signal != "loss":
        summary += ", while the loss agrees"
    expected = float(np.median(difference.expected[window.start : window.stop]))
    return subject.finding(
        measure.signal,
        name,
        step,
        f"{summary}.",
        shape=shape,
        observed=float(np.median(difference.observed[window.start : window.stop])),
        expected=expected,
        band=abs(expected) * _limit(result, window),
        excess=window.excess,
    )


def of_a_learning_rate(subject: Subject, name: str, result: RateResult, loss_agrees: bool) -> Finding:
    """For one that has a `first_wrong`."""
    apart = np.abs(result.observed - result.expected)
    width = result.band * np.abs(result.expected)
    is_from_the_first_wrong = np.arange(len(apart)) >= (result.first_wrong or 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        excess = np.where(is_from_the_first_wrong & (apart != 0), apart / width, 0.0)
    deviation = _deviation(
        result.steps.tolist(), result.observed, result.expected, np.full(len(apart), result.band), excess
    )
    return deviation_findings.describe(subject, name, measures.MEASURES["lr"], deviation, loss_agrees)


def _what_it_does(subject: Subject, result: CurveResult, departure: Departure) -> tuple[Shape, str]:
    steps = result.difference.steps
    window = departure.window
    step = steps[departure.point]
    first, last = steps[window.start], steps[window.stop - 1]
    share = result.difference.as_a_share(window.level, window.start)
    apart = f"{_apart(share)} {subject.against}"
    if departure.kind == "spikes":
        ours = f"has {len(result.spikes.points):,} spikes from step {step}, up to {apart} at step {first}"
        return "spike", f"{ours}, where {subject.against} has {count(result.spikes.of_the_baseline, 'spike')}"
    limit = percent(_limit(result, window))
    if first == last:
        return "offset", f"is {apart} at step {last}, where the limit is {limit}"
    where = f"where the limit on a {departure.kind} difference is {limit}"
    over_the_window = f"and is {_apart(share)} it over steps {first} to {last}, {where}"
    if departure.kind == "passing":
        return "offset", f"parts from {subject.against} at step {step}, {over_the_window}"
    if curve.grows(result.difference, departure):
        return "drift", f"drifts from {subject.against} from step {step}, {over_the_window}"
    return "offset", f"is {apart} from step {step} to the end, {where}"


def _apart(share: float) -> str:
    """Ends where the name of the other run follows."""
    if -0.5 < share < 1:
        return f"{percent(abs(share))} {'above' if share > 0 else 'below'}"
    factor = 1 + share
    return f"{factor:,.0f} times" if factor >= 100 else f"{factor:.2g} times"


def _limit(result: CurveResult, window: Window) -> float:
    """A window's band as a share of the expected value, on the side of its level."""
    return abs(result.difference.as_a_share(math.copysign(window.band, window.level), window.start))


def _as_a_deviation(result: CurveResult) -> Deviation:
    """The first points, so that a fault there is described as it is in any other cell."""
    difference = result.difference
    stop = len(result.early_bands)
    relative = difference.relative[:stop]
    limits = np.abs(np.expm1(np.copysign(result.early_bands.clip(max=_WIDEST), relative)))
    is_outside = first_points.excess(difference, result.tolerance, result.early_bands) > 1
    excess = np.abs(np.expm1(relative)) / limits
    excess = np.where(is_outside, excess, excess.clip(max=1))
    return _deviation(
        difference.steps[:stop].tolist(), difference.observed[:stop], difference.expected[:stop], limits, excess
    )


def _deviation(steps: list[int], observed: Array, expected: Array, limits: Array, excess: Array) -> Deviation:
    def trace(values: Array) -> Trace:
        return Trace(tuple(steps), SCALAR, values.reshape(-1, 1, 1))

    widths = limits * np.abs(expected)
    return Deviation(trace(observed), trace(expected), widths[:, None], excess[:, None], limits[:, None])
