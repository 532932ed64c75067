"""The matrix in two dimensions. Each square holds the cells that differ only in the other axes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from runner.judge.verdict import CellVerdict
from runner.plan.axes import Value
from runner.report import wording

_TELLING = ("zero_stage", "hpz", "scenario", "driver", "nodes", "offload", "precision", "model")


@dataclass(frozen=True)
class Grid:
    columns: list[str]
    rows: dict[str, list[list[CellVerdict]]]


def lay_out(cells: list[CellVerdict]) -> Grid:
    """By the two axes that have the most values, of those that people think in."""
    values = {name: sorted({cell.axes[name] for cell in cells}, key=_order) for name in wording.varied(cells)}
    ranked = sorted(values, key=lambda name: (name != "zero_stage", name not in _TELLING, -len(values[name])))
    across, down, *_ = (*ranked, "", "")
    squares = defaultdict(list)
    for cell in cells:
        squares[cell.axes.get(down), cell.axes.get(across)].append(cell)

    def heads(name: str) -> dict[str, Value | None]:
        return {f"{name} {value}": value for value in values[name]} if name else {"": None}

    rows = {head: [squares[row, column] for column in heads(across).values()] for head, row in heads(down).items()}
    return Grid(list(heads(across)), rows)


def _order(value: Value) -> tuple[bool, Value]:
    return isinstance(value, str), value
