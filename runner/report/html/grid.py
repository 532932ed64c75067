"""The matrix in two dimensions. Each square holds the cells that differ only in the other axes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from runner.judge.verdict import CellVerdict
from runner.plan.axes import Value, value_of
from runner.report import wording

_PREFERRED_AXES = ("zero_stage", "hpz", "scenario", "driver", "nodes", "offload", "precision", "model")


@dataclass(frozen=True)
class Grid:
    """A table of cells. A title is empty where no axis varies in that direction."""

    columns: list[str]  # their titles
    rows: dict[str, list[list[CellVerdict]]]  # by title, the cells in each column


def lay_out(cells: list[CellVerdict]) -> Grid:
    """Arranges the cells by two axes: the ZeRO stage, or else the preferred axes that have the most values."""
    values = {
        name: sorted({value_of(cell.axes, name) for cell in cells}, key=_numbers_first)
        for name in wording.varied_axes(cells)
    }
    ranked = sorted(values, key=lambda name: (name != "zero_stage", name not in _PREFERRED_AXES, -len(values[name])))
    column_axis = ranked[0] if ranked else ""
    row_axis = ranked[1] if len(ranked) > 1 else ""
    squares = defaultdict(list)
    for cell in cells:
        row_value, column_value = (value_of(cell.axes, axis) if axis else None for axis in (row_axis, column_axis))
        squares[row_value, column_value].append(cell)

    def values_by_title(axis: str) -> dict[str, Value | None]:
        if not axis:
            return {"": None}
        return {f"{axis} {value}": value for value in values[axis]}

    columns = values_by_title(column_axis)
    rows = {}
    for title, row_value in values_by_title(row_axis).items():
        rows[title] = [squares[row_value, column_value] for column_value in columns.values()]
    return Grid(list(columns), rows)


def _numbers_first(value: Value) -> tuple[bool, Value]:
    return isinstance(value, str), value
