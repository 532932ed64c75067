"""The chart of a logged curve: both runs, above their signed difference and its band."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from runner.judge.logs.curve import CurveResult
from runner.judge.logs.difference import stretches
from runner.report.html import charts
from runner.report.html.charts import Chart
from runner.store.attempt import Array, Trace

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BINS = 200
_LEVELS = 40
_MOST_WITH_MARKERS = 60
_LARGEST_IN_PERCENT = 1.0  # a larger difference is drawn as a ratio, on a log scale


@dataclass(frozen=True)
class LoggedCurve:
    """The data for one chart."""

    title: str
    traces: dict[str, Trace]  # by the name of the line
    result: CurveResult | None  # None for a series that has no band, such as a cost
    first_bad: int | None  # the step of its finding


def draw(data: LoggedCurve) -> Chart:
    """A long run is thinned to the lowest and the highest point of each stretch, so that no spike is lost."""
    parts_at = data.first_bad if data.first_bad is not None or data.result is None else data.result.parts_at
    description = f"{data.title} by step" + (", and the difference with its band." if data.result else ".")
    if parts_at is not None:
        description += f" The runs part at step {parts_at}."
    last_step = max(trace.steps[-1] for trace in data.traces.values())
    if all(np.isfinite(trace.sizes).all() for trace in data.traces.values()):  # a NaN counts beyond the shorter run
        last_step = min(trace.steps[-1] for trace in data.traces.values())
    with charts.new_figure(4.6, 4.4 if data.result else 2.9) as figure:
        if data.result:
            top, bottom = figure.subplots(2, sharex=True)
            _draw_difference(bottom, data.result)
            figure.subplots_adjust(left=0.18, right=0.96, top=0.87, bottom=0.11, hspace=0.12)
        else:
            top = bottom = figure.subplots()
            figure.subplots_adjust(left=0.18, right=0.96, top=0.8, bottom=0.17)
        for side, trace in data.traces.items():
            stop = int(np.searchsorted(trace.step_array, last_step, side="right"))
            kept = _extremes(trace.sizes[:stop, 0])
            points = dict(zip(trace.step_array[kept].tolist(), trace.sizes[kept, 0].tolist(), strict=True))
            charts.draw_line(top, side, points, thin=stop > _MOST_WITH_MARKERS)
            if not np.isfinite(trace.sizes).all():
                description += f" The {side} has NaN or infinite values."
        if parts_at is not None:
            colour = "#cf222e" if data.first_bad is not None else "#57606a"
            top.axvline(parts_at, color=colour, linewidth=1)
            bottom.axvline(parts_at, color=colour, linewidth=1, label=f"part at step {parts_at}")
        top.set_ylabel(data.title if len(data.title) < 26 else f"{data.title[:24]}...")
        bottom.set_xlabel("step")
        bottom.xaxis.get_major_locator().set_params(integer=True, nbins=5)
        figure.legend(loc="upper center", ncols=3, frameon=False, columnspacing=1, fontsize=9)
        return charts.to_chart(figure, description)


def _draw_difference(axes: Axes, result: CurveResult) -> None:
    steps, relative = result.difference.steps, result.difference.relative
    band = _band(result)
    in_percent = np.abs(relative).max() < _LARGEST_IN_PERCENT and band.max() < _LARGEST_IN_PERCENT

    def shown(values: Array) -> Array:
        return 100 * np.expm1(values) if in_percent else values / np.log(10)

    changes = np.flatnonzero(np.diff(band))
    corners = np.unique([0, *changes, *(changes + 1), len(band) - 1])
    axes.fill_between(steps[corners], shown(-band[corners]), shown(band[corners]), label="band", **charts.BAND_STYLE)
    if len(steps) == 1:
        axes.vlines(steps, shown(-band), shown(band), color="#8c959f", alpha=0.25, linewidth=12)
    axes.axhline(0, color="#57606a", linewidth=0.6)
    kept = _extremes(relative)
    marker = "." if len(steps) <= _LEVELS else ""
    axes.plot(steps[kept], shown(relative[kept]), color="#c2410c", linewidth=0.6, alpha=0.6, marker=marker)
    if len(steps) > _LEVELS:
        bounds = stretches(len(steps), 5, _LEVELS)
        levels = np.array([result.difference.level(start, stop) for start, stop in bounds])
        middles = [steps[(start + stop) // 2] for start, stop in bounds]
        axes.plot(middles, shown(levels), color="#24292f", linewidth=1.4, label="median")
    axes.set_ylabel("difference, %" if in_percent else "ratio")
    if not in_percent:
        axes.yaxis.set_major_formatter(lambda power, _: f"{float(f'{10**power:.2g}'):,g}x")


def _band(result: CurveResult) -> Array:
    """At each point, the band on a change that lasts from there on, or that of the test which found a departure."""
    band = np.empty(len(result.difference))
    for window in result.endings:
        band[window.start :] = window.band
    departure = result.departure
    if departure and departure.kind == "early":
        band[: len(result.early_bands)] = result.early_bands
    elif departure and departure.kind != "spikes":
        band[departure.window.start : departure.window.stop] = departure.window.band
    return band


def _extremes(values: Array) -> list[int]:
    """The places of the points to draw. NaN is both the lowest and the highest of its stretch."""
    if len(values) <= 2 * _BINS:
        return list(range(len(values)))
    kept = {0, len(values) - 1}
    for start, stop in itertools.pairwise(np.linspace(0, len(values), _BINS + 1, dtype=int).tolist()):
        kept |= {start + int(values[start:stop].argmin()), start + int(values[start:stop].argmax())}
    return sorted(kept)
