"""The charts, as SVG images. Lines differ in dash and marker as well as in colour."""

from __future__ import annotations

import base64
import contextlib
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.judge.verdict import Ratio
from runner.report.costs import ScalingPoint

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Series = Mapping[int, float]  # a value for each step, or for each number of nodes

_LINE_STYLES: dict[str, dict[str, Any]] = {
    "reference": {"color": "#57606a", "linestyle": ":", "linewidth": 1.6},
    "baseline": {"color": "#0969da", "linestyle": "--", "marker": "o", "markerfacecolor": "none", "markersize": 7},
    "candidate": {"color": "#c2410c", "linestyle": "-", "marker": "s", "markersize": 3.5},
}
BAND_STYLE: dict[str, Any] = {"color": "#8c959f", "alpha": 0.25, "linewidth": 0}
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "text.parse_math": False,
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_MAX_MARKERS = 24


@dataclass(frozen=True)
class Chart:
    """An image to embed in the page, with its alt text."""

    source: str  # a data URL
    description: str


@dataclass(frozen=True)
class Curves:
    """The data for the chart of one measure, such as the loss, by step."""

    title: str
    observed: dict[str, Series]  # by side
    gaps: dict[str, Series] = field(default_factory=dict)  # by side, the distance from that side's own reference
    reference: Series = field(default_factory=dict)
    band: Series = field(default_factory=dict)  # how far from the reference a value may be
    first_bad: int | None = None  # the step of the first finding


def curves(data: Curves) -> Chart:
    """Draws a measure by step, above its difference from the reference on a log scale."""
    non_finite_sides = [side for side, series in data.observed.items() if not np.isfinite(list(series.values())).all()]
    description = f"{data.title} by step, and its difference from the reference on a log scale."
    if data.first_bad:
        description += f" The first bad step is {data.first_bad}."
    for side in non_finite_sides:
        description += f" The {side} has NaN or infinite values."

    with new_figure(4.6, 4.4) as figure:
        top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 2))
        figure.subplots_adjust(left=0.16, right=0.97, top=0.86, bottom=0.11, hspace=0.12)
        _draw_values(top, data)
        _draw_gaps(bottom, data)
        for axes in (top, bottom):
            if non_finite_sides:  # make room for their marks, above the lines
                low, high = axes.get_ylim()
                axes.set_ylim(low, high + 0.35 * len(non_finite_sides) * (high - low))
            if data.first_bad:
                axes.axvline(data.first_bad, color="#cf222e", linewidth=1, label="first bad step")
        top.set_ylabel(data.title)
        bottom.set(xlabel="step", ylabel="|difference|")
        bottom.xaxis.get_major_locator().set_params(integer=True)
        figure.legend(*top.get_legend_handles_labels(), loc="upper center", ncols=3, frameon=False, columnspacing=1)
        return to_chart(figure, description)


def ratios(title: str, rows: Sequence[tuple[str, Ratio]]) -> Chart:
    """Draws one cost's ratio of candidate to baseline, with its interval, for each named cell."""
    height = 1.0 + 0.5 * len(rows)
    with new_figure(4.6, height) as figure:
        axes = figure.subplots()
        figure.subplots_adjust(left=0.04, right=0.96, top=1 - 0.3 / height, bottom=0.55 / height)
        threshold = rows[0][1].threshold
        axes.axvspan(1 / (1 + threshold), 1 + threshold, **BAND_STYLE)
        axes.axvline(1, color="#57606a", linewidth=0.8)
        low = min(0.85, *(max(ratio.low, ratio.ratio / 2) * 0.97 for _, ratio in rows))
        high = max(1.15, *(min(ratio.high, ratio.ratio * 2) * 1.03 for _, ratio in rows))
        for row, (name, ratio) in enumerate(rows):
            colour = "#cf222e" if ratio.answer == "worse" else "#24292f"
            axes.plot([ratio.low, ratio.high], [row, row], color=colour, marker="|")
            axes.plot(ratio.ratio, row, color=colour, marker="o", markersize=5)
            axes.text(low, row - 0.22, f"{name}: {ratio.answer}", fontsize=8.5, color=colour)
        axes.set(xlim=(low, high), ylim=(len(rows) - 0.6, -0.7), yticks=[], title=title)
        axes.set_xlabel(f"candidate / baseline; shaded: within {threshold:.0%}")
        axes.spines["left"].set_visible(False)
        return to_chart(figure, f"{title}: each cell's ratio with its interval.")


def scaling(points: Sequence[ScalingPoint]) -> Chart:
    """Draws the efficiency of one series by its number of nodes."""
    with new_figure(4.6, 3.2) as figure:
        axes = figure.subplots()
        figure.subplots_adjust(left=0.16, right=0.97, top=0.9, bottom=0.16)
        nodes = [point.nodes for point in points]
        axes.plot(nodes, [100] * len(nodes), label="ideal", **_LINE_STYLES["reference"])
        for side in points[0].efficiencies:
            draw_line(axes, side, {point.nodes: 100 * point.efficiencies[side] for point in points})
        axes.set(xticks=nodes, xlabel="nodes", ylabel="efficiency, %", title=points[0].series, ylim=(0, None))
        axes.legend(frameon=False, loc="lower left")
        return to_chart(figure, f"Efficiency by node count for {points[0].series}.")


def _draw_values(axes: Axes, data: Curves) -> None:
    if data.band:
        steps = list(data.band)
        widths = np.array(list(data.band.values()))
        expected = np.array([data.reference[step] for step in steps])
        axes.fill_between(steps, expected - widths, expected + widths, label="band", **BAND_STYLE)
    for side, series in {"reference": data.reference, **data.observed}.items():
        draw_line(axes, side, series)


def _draw_gaps(axes: Axes, data: Curves) -> None:
    """Draws logarithms on a linear axis, since matplotlib's log scale takes most of a chart's time to label."""
    positive_gaps = []
    for series in (*data.gaps.values(), data.band):
        positive_gaps += [gap for gap in series.values() if 0 < gap < math.inf]
    zero_power = math.floor(math.log10(min(positive_gaps, default=1e-7))) - 1
    floor = 10.0**zero_power  # where a gap of exactly zero is drawn

    for side, series in data.gaps.items():
        logarithms = {step: math.log10(max(gap, floor)) if math.isfinite(gap) else gap for step, gap in series.items()}
        draw_line(axes, side, logarithms)
    widths = np.array(list(data.band.values()))
    axes.fill_between(list(data.band), math.log10(floor), np.log10(np.maximum(widths, floor)), **BAND_STYLE)

    _, high = axes.get_ylim()
    stride = max(1, math.ceil((high - zero_power) / 4))
    powers = range(zero_power, math.ceil(high) + 1, stride)
    axes.set_yticks(powers, ["0" if power == zero_power else f"1e{power}" for power in powers])


def draw_line(axes: Axes, side: str, series: Series, thin: bool = False) -> None:
    """A value that is not finite breaks the line and is marked at the top. It is never drawn as a number."""
    if not series:
        return
    steps = list(series)
    values = np.array(list(series.values()))
    finite_values = np.where(np.isfinite(values), values, np.nan)
    style = _LINE_STYLES[side] | {"linewidth": 0.7, "marker": ""} if thin else _LINE_STYLES[side]
    axes.plot(steps, finite_values, label=side, markevery=max(1, len(steps) // _MAX_MARKERS), **style)
    _mark_non_finite(axes, side, series)


def _mark_non_finite(axes: Axes, side: str, series: Series) -> None:
    steps = list(series)
    bad_steps = [step for step in steps if not math.isfinite(series[step])]
    if not bad_steps:
        return
    height = 0.95 if side == "candidate" else 0.72  # as a share of the chart's height
    transform = axes.get_xaxis_transform()
    colour = _LINE_STYLES[side]["color"]
    marked_steps = bad_steps[:: max(1, len(bad_steps) // _MAX_MARKERS)]
    axes.plot(marked_steps, [height] * len(marked_steps), "x", color=colour, transform=transform)

    first_bad = bad_steps[0]
    kind = "NaN" if math.isnan(series[first_bad]) else "inf"
    in_right_half = first_bad > (steps[0] + steps[-1]) / 2
    axes.annotate(
        f"{side}: {kind}",
        (first_bad, height),
        xycoords=transform,
        xytext=(-5 if in_right_half else 5, -14),
        textcoords="offset points",
        ha="right" if in_right_half else "left",
        color=colour,
        fontweight="bold",
    )


@contextlib.contextmanager
def new_figure(width: float, height: float) -> Iterator[Figure]:
    """A figure of that size in inches, in the report's style."""
    import matplotlib.style  # imported late, since most reports of a run in progress draw nothing
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", _STYLE]):
        yield Figure((width, height))


def to_chart(figure: Figure, description: str) -> Chart:
    """The figure as an image to embed."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format")))
    compact = b" ".join(svg.getvalue().split()).replace(b"'DejaVu Sans'", b"system-ui")
    return Chart(f"data:image/svg+xml;base64,{base64.b64encode(compact).decode()}", description)
