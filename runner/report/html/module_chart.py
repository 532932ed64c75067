"""Draws a traced cell's modules against its steps, coloured by how far each is from what it should be."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from runner.judge.location import first_wrong, traced_runs
from runner.judge.location.distances import StepDistances
from runner.judge.verdict import CellVerdict, Location, Phase
from runner.report.html.charts import Chart, new_figure, to_chart
from runner.store.attempt import Array, Evidence
from runner.store.manifest import Manifest, Stack

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PANELS: tuple[Phase, ...] = ("loading", "forward", "backward", "reduction", "update")
_MOST_ROWS = 48
_LONGEST_LABEL = 44
# Each colour is lighter than the next, so that the order holds in grey too.
_LEVELS = {
    "within the noise": "#dbe9f6",
    "under 0.01%": "#fee391",
    "under 1%": "#fec44f",
    "under 10%": "#f98a1f",
    "under 100%": "#d7480e",
    "100% or more": "#8c1d04",
    "not finite": "#3d2a56",
}
_LIMITS = (1e-4, 1e-2, 0.1, 1.0, math.inf)


def for_cell(manifest: Manifest, evidence: Evidence, candidate: Stack, judged: CellVerdict) -> Chart | None:
    """None for a cell that was not traced."""
    runs = traced_runs.of(manifest, evidence, candidate, judged)
    steps = first_wrong.compare(runs, evidence) if runs else None
    if not (runs and judged.lead and steps and any(step.distances for step in steps)):
        return None
    return draw(steps, judged.lead.location, runs.against)


def draw(steps: Sequence[StepDistances], location: Location | None, against: str) -> Chart:
    """One panel for each phase. A square shows its module's furthest point, and the first wrong one is ringed."""
    from matplotlib.patches import Patch

    row_of = _rows(steps, location)
    rows = list(dict.fromkeys(row_of.values()))
    height = 1.5 + 0.17 * len(rows)
    with new_figure(10.5, height) as figure:
        columns = {phase: [step for step in steps if _has(step, phase)] or steps[:1] for phase in _PANELS}
        widths = [len(columns[phase]) for phase in _PANELS]
        panels = figure.subplots(1, len(_PANELS), sharey=True, width_ratios=widths)
        figure.subplots_adjust(left=0.29, right=0.99, top=1 - 0.85 / height, bottom=0.5 / height, wspace=0.12)
        for axes, phase in zip(panels, _PANELS, strict=True):
            numbers = [step.step for step in columns[phase]]
            _draw_panel(axes, phase, numbers, _levels(columns[phase], phase, row_of, rows))
            if location and location.phase == phase and location.step in numbers and location.module in row_of:
                centre = numbers.index(location.step), rows.index(row_of[location.module])
                axes.plot(*centre, "o", markersize=15, markerfacecolor="none", color="#218bff", mew=3, clip_on=False)
        panels[0].set_yticks(range(len(rows)), map(_label, rows), fontsize=8)
        panels[0].set_ylim(len(rows) - 0.5, -0.5)
        for label, row in zip(panels[0].get_yticklabels(), rows, strict=True):
            if location and row == row_of.get(location.module):
                label.set(fontweight="bold", color="#0550ae")
        figure.supxlabel("step", x=0.64, fontsize=10)
        handles = [Patch(color=colour, label=name) for name, colour in _LEVELS.items()]
        title = f"Distance from {against}. A blank was not compared."
        if location:
            title += " The ring marks where it first goes wrong."
        figure.legend(handles=handles, title=title, loc="upper right", ncols=len(handles), frameon=False, fontsize=9)
        description = f"Each module's distance from {against}, by step and phase."
        return to_chart(figure, f"{description} {location.summary}" if location else description)


def _draw_panel(axes: Axes, phase: Phase, steps: list[int], levels: Array) -> None:
    from matplotlib.colors import ListedColormap

    colours = ListedColormap(list(_LEVELS.values()))
    axes.imshow(levels, cmap=colours, vmin=-0.5, vmax=len(_LEVELS) - 0.5, aspect="auto", interpolation="none")
    rows, columns = levels.shape
    axes.hlines(np.arange(rows) - 0.5, -0.5, columns - 0.5, color="white", linewidth=0.6)
    axes.vlines(np.arange(columns) - 0.5, -0.5, rows - 0.5, color="white", linewidth=0.6)
    stride = math.ceil(len(steps) / (6 if steps[-1] < 100 else 3))
    axes.set_xticks(range(0, len(steps), stride), map(str, steps[::stride]), fontsize=8)
    axes.set_title(phase, fontsize=10, loc="right" if phase == "loading" else "center")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _has(step: StepDistances, phase: Phase) -> bool:
    return any(distance.phase == phase for distance in step.distances)


def _levels(steps: Sequence[StepDistances], phase: Phase, row_of: dict[str, str], rows: list[str]) -> Array:
    """By row and step, the index in `_LEVELS`, or NaN."""
    position = {row: index for index, row in enumerate(rows)}
    levels = np.full((len(rows), len(steps)), np.nan)
    for column, step in enumerate(steps):
        for distance in step.distances:
            if distance.phase == phase:
                level = 0 if distance.excess <= 1 else 1 + sum(distance.relative >= limit for limit in _LIMITS)
                square = position[row_of[distance.point.module]], column
                levels[square] = np.fmax(levels[square], level)
    return levels


def _rows(steps: Sequence[StepDistances], location: Location | None) -> dict[str, str]:
    """By module, in the order in which they finish, its row. In a large model, a layer's modules share one.

    The first wrong module always has its own.
    """
    distances = [distance for step in steps for distance in step.distances]
    outputs = [distance for distance in distances if distance.point.kind == "output"]
    modules = list(dict.fromkeys(distance.point.module for distance in (*outputs, *distances)))
    rows = {module: module if len(modules) <= _MOST_ROWS else _layer_of(module) for module in modules}
    if location and location.module in rows:
        rows[location.module] = location.module
    return rows


def _layer_of(module: str) -> str:
    """Its name up to its number in a list of layers, as `model.layers.3` for `model.layers.3.mlp.up_proj`."""
    layer = re.match(r"(.*?\.)?\d+(?=\.)", module)
    return layer[0] if layer else module


def _label(row: str) -> str:
    return f"…{row[1 - _LONGEST_LABEL :]}" if len(row) > _LONGEST_LABEL else row or "the model, and its loss"
