"""Recognises the shape of a deviation, which often names its cause."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from runner.judge.deviation import Deviation
from runner.judge.verdict import Shape
from runner.plan.cells import Cell
from runner.store.attempt import SCALAR

_STEADY_STEPS = 3  # later on, a fault has moved the weights, and the ratio with them
_STEADY_WITHIN = 0.1  # of the factor's own distance from 1
_FROZEN_BELOW = 0.05
_HEALED_BELOW = 0.1


@dataclass(frozen=True)
class Recognised:
    """The shape of one deviation."""

    shape: Shape
    factor: float | None = None
    factor_names: tuple[str, ...] = ()
    healed_at: int | None = None


def recognise(deviation: Deviation, cell: Cell) -> Recognised:
    """Looks in turn for a NaN, a steady factor, frozen tensors, a spike and a drift. Anything else is an offset."""
    row = deviation.first_row
    worst = deviation.excess.max(axis=1)
    later = worst[row + 1 :]
    if not np.isfinite(deviation.observed.values[row]).all():
        finite = later.size > 0 and np.isfinite(later).all()
        return Recognised("nan", healed_at=deviation.observed.steps[row + 1] if finite else None)
    if factor := _steady_factor(deviation, row):
        return Recognised("factor", factor, _factor_names(factor, deviation, cell))
    if deviation.observed.tensors != SCALAR:
        return Recognised("frozen" if frozen(deviation) else "offset")
    if later.size and later.max() < max(1.0, _HEALED_BELOW * worst[row]):
        return Recognised("spike", healed_at=deviation.observed.steps[row + 1])
    apart = np.abs(deviation.observed.sizes - deviation.expected.sizes)[row:, 0]
    grows = row > 0 and apart.size > 2 and apart[apart.size // 2 :].mean() > 2 * apart[0]
    return Recognised("drift" if grows else "offset")


def frozen(deviation: Deviation) -> list[str]:
    """The tensors that hardly move. Weight decay can still move one that gets no gradient, so a little is allowed."""
    still = (deviation.observed.sizes < _FROZEN_BELOW * deviation.expected.sizes) & (deviation.excess > 1)
    return [name for name, is_still in zip(deviation.observed.tensors, still[-1], strict=True) if is_still]


def _steady_factor(deviation: Deviation, row: int) -> float | None:
    rows = slice(row, row + _STEADY_STEPS) if deviation.observed.tensors == SCALAR else slice(row, row + 1)
    observed = deviation.observed.sizes[rows]
    expected = deviation.expected.sizes[rows]
    moving = expected != 0
    if moving.sum() < 2 or not (observed[moving] / expected[moving] > 0).all():
        return None
    logs = np.log(observed[moving] / expected[moving])
    factor = logs[0] if deviation.observed.tensors == SCALAR else np.median(logs)
    steady = np.abs(logs - factor) < _STEADY_WITHIN * abs(factor)
    return math.exp(factor) if steady.mean() > 0.9 else None


def _factor_names(factor: float, deviation: Deviation, cell: Cell) -> tuple[str, ...]:
    row = deviation.first_row
    relative = deviation.width[row] / np.abs(deviation.expected.sizes[row]).clip(min=1e-30)
    within = max(float(np.median(relative)), 1e-3)
    accumulation = int(cell.axes["grad_accum"])
    counts = {"grad_accum": accumulation, "world_size": cell.ranks}
    if accumulation > 1 and cell.ranks > 1:
        counts["(grad_accum x world_size)"] = accumulation * cell.ranks
    known = {name: float(count) for name, count in counts.items() if count > 1}
    known |= {f"1/{name}": 1 / count for name, count in known.items()}
    return tuple(name for name, value in known.items() if abs(factor / value - 1) <= within)
