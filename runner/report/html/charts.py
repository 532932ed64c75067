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
from runner.report.costs import Scaled

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Series = Mapping[int, float]

_LOOKS: dict[str, dict[str, Any]] = {
    "reference": {"color": "#57606a", "linestyle": ":", "linewidth": 1.6},
    "baseline": {"color": "#0969da", "linestyle": "--", "marker": "o", "markerfacecolor": "none", "markersize": 7},
    "candidate": {"color": "#c2410c", "linestyle": "-", "marker": "s", "markersize": 3.5},
}
_BAND: dict[str, Any] = {"color": "#8c959f", "alpha": 0.25, "linewidth": 0}
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False, "font.size": 10}
_STYLE |= {"font.sans-serif": ["DejaVu Sans"], "axes.spines.top": False, "axes.spines.right": False}
_MOST_MARKERS = 24


@dataclass(frozen=True)
class Chart:
    source: str  # a data URL
    description: str


@dataclass(frozen=True)
class Curves:
    title: str
    observed: dict[str, Series]  # by side
    gaps: dict[str, Series] = field(default_factory=dict)  # from each side's own reference
    reference: Series = field(default_factory=dict)
    band: Series = field(default_factory=dict)
    first_bad: int | None = None


def curves(given: Curves) -> Chart:
    with _figure(4.6, 4.4) as figure:
        top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 2))
        figure.subplots_adjust(left=0.16, right=0.97, top=0.86, bottom=0.11, hspace=0.12)
        steps, widths = list(given.band), np.array(list(given.band.values()))
        expected = np.array([given.reference[step] for step in steps])
        if steps:
            top.fill_between(steps, expected - widths, expected + widths, label="band", **_BAND)
        for side, series in {"reference": given.reference, **given.observed}.items():
            _line(top, side, series)
        sizes = [
            size for series in (*given.gaps.values(), given.band) for size in series.values() if 0 < size < math.inf
        ]
        floor = 10.0 ** (math.floor(math.log10(min(sizes, default=1e-7))) - 1)  # stands for exactly zero
        for side, series in given.gaps.items():
            _line(
                bottom,
                side,
                {step: math.log10(max(size, floor)) if math.isfinite(size) else size for step, size in series.items()},
            )
        broken = [side for side, series in given.observed.items() if not np.isfinite(list(series.values())).all()]
        _as_powers(bottom, steps, widths, floor)
        for axes in (top, bottom) if broken else ():  # room for the marks, clear of the lines
            low, high = axes.get_ylim()
            axes.set_ylim(low, high + 0.35 * len(broken) * (high - low))
        for axes in (top, bottom) if given.first_bad else ():
            axes.axvline(given.first_bad, color="#cf222e", linewidth=1, label="first bad step")
        top.set_ylabel(given.title)
        bottom.set(xlabel="step", ylabel="|difference|")
        bottom.xaxis.get_major_locator().set_params(integer=True)
        figure.legend(*top.get_legend_handles_labels(), loc="upper center", ncols=3, frameon=False, columnspacing=1)
        told = f"{given.title} by step, and its difference from the reference on a log scale."
        told += f" The first bad step is {given.first_bad}." * bool(given.first_bad)
        return _chart(figure, told + "".join(f" The {side} has NaN or infinite values." for side in broken))


def ratios(title: str, rows: Sequence[tuple[str, Ratio]]) -> Chart:
    height = 1.0 + 0.5 * len(rows)
    with _figure(4.6, height) as figure:
        axes = figure.subplots()
        figure.subplots_adjust(left=0.04, right=0.96, top=1 - 0.3 / height, bottom=0.55 / height)
        threshold = rows[0][1].threshold
        axes.axvspan(1 / (1 + threshold), 1 + threshold, **_BAND)
        axes.axvline(1, color="#57606a", linewidth=0.8)
        low = min(0.85, *(max(one.low, one.ratio / 2) * 0.97 for _, one in rows))
        high = max(1.15, *(min(one.high, one.ratio * 2) * 1.03 for _, one in rows))
        for at, (name, one) in enumerate(rows):
            colour = "#cf222e" if one.answer == "worse" else "#24292f"
            axes.plot([one.low, one.high], [at, at], color=colour, marker="|")
            axes.plot(one.ratio, at, color=colour, marker="o", markersize=5)
            axes.text(low, at - 0.22, f"{name}: {one.answer}", fontsize=8.5, color=colour)
        axes.set(xlim=(low, high), ylim=(len(rows) - 0.6, -0.7), yticks=[], title=title)
        axes.set_xlabel(f"candidate / baseline; shaded: within {threshold:.0%}")
        axes.spines["left"].set_visible(False)
        return _chart(figure, f"{title}: each cell's ratio with its interval.")


def scaling(points: Sequence[Scaled]) -> Chart:
    with _figure(4.6, 3.2) as figure:
        axes = figure.subplots()
        figure.subplots_adjust(left=0.16, right=0.97, top=0.9, bottom=0.16)
        nodes = [point.nodes for point in points]
        axes.plot(nodes, [100] * len(nodes), label="ideal", **_LOOKS["reference"])
        for side in points[0].efficiencies:
            _line(axes, side, {point.nodes: 100 * point.efficiencies[side] for point in points})
        axes.set(xticks=nodes, xlabel="nodes", ylabel="efficiency, %", title=points[0].series, ylim=(0, None))
        axes.legend(frameon=False, loc="lower left")
        return _chart(figure, f"Efficiency by node count for {points[0].series}.")


def _line(axes: Axes, side: str, series: Series) -> None:
    """What is not finite breaks the line, and is written out at the top, never drawn as a number."""
    if not series:
        return
    steps, values = list(series), np.array(list(series.values()))
    every = max(1, len(steps) // _MOST_MARKERS)
    axes.plot(steps, np.where(np.isfinite(values), values, np.nan), label=side, markevery=every, **_LOOKS[side])
    if broken := [step for step in steps if not math.isfinite(series[step])]:
        height, place = 0.95 if side == "candidate" else 0.72, axes.get_xaxis_transform()
        marked, colour = broken[:: max(1, len(broken) // _MOST_MARKERS)], _LOOKS[side]["color"]
        axes.plot(marked, [height] * len(marked), "x", color=colour, transform=place)
        word = f"{side}: {'NaN' if math.isnan(series[broken[0]]) else 'inf'}"
        late = broken[0] > (steps[0] + steps[-1]) / 2
        offset: Any = {
            "xytext": (-5 if late else 5, -14),
            "textcoords": "offset points",
            "ha": "right" if late else "left",
        }
        axes.annotate(word, (broken[0], height), xycoords=place, color=colour, fontweight="bold", **offset)


def _as_powers(axes: Axes, steps: list[int], widths: Any, floor: float) -> None:
    """A log scale by hand, since matplotlib's own takes most of a chart's time to label."""
    axes.fill_between(steps, math.log10(floor), np.log10(np.maximum(widths, floor)), **_BAND)
    zero, high = round(math.log10(floor)), axes.get_ylim()[1]
    stride = max(1, math.ceil((high - zero) / 4))
    powers = range(zero, math.ceil(high) + 1, stride)
    axes.set_yticks(powers, ["0" if power == zero else f"1e{power}" for power in powers])


@contextlib.contextmanager
def _figure(width: float, height: float) -> Iterator[Figure]:
    import matplotlib.style  # only now, since most reports of a run in progress draw nothing
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", _STYLE]):
        yield Figure((width, height))


def _chart(figure: Figure, description: str) -> Chart:
    drawn = io.BytesIO()
    figure.savefig(drawn, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format")))
    compact = b" ".join(drawn.getvalue().split()).replace(b"'DejaVu Sans'", b"system-ui")
    return Chart(f"data:image/svg+xml;base64,{base64.b64encode(compact).decode()}", description)
