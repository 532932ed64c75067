"""Turns a log's rows into curves by step."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal

from .errors import LogError, NoLossError
from .rows import SOURCE, SPELLINGS, Row

Curve = dict[int, float]  # by step, in order

MAX_ROWS = 2_000_000
_REPEATED = "A log repeats steps, as after a resume. The later ones count, and the broken-off tail does not."


@dataclass(frozen=True)
class Log:
    """The curves of one training run. It always has a `loss`."""

    curves: dict[str, Curve]
    notes: list[str] = field(default_factory=list)  # what was assumed
    counted: bool = False  # it names no steps, so its rows were counted
    epochs: Curve = field(default_factory=dict)  # where Trainer wrote it
    resolution: dict[str, float] = field(default_factory=dict)  # by measure, the last decimal place that is shown

    def renumbered(self, new_steps: Mapping[int, int]) -> Log:
        """With each step replaced by its new number. Those that have none are dropped."""
        curves = {}
        for name, curve in self.curves.items():
            curves[name] = {new_steps[step]: value for step, value in curve.items() if step in new_steps}
        return replace(self, curves=curves)

    def steps(self) -> set[int]:
        """Every step at which any curve has a value."""
        return {step for curve in self.curves.values() for step in curve}

    def without_step_zero(self) -> Log:
        """Drops what was logged before the first step."""
        return self.renumbered({step: step for step in self.steps() if step})

    def from_step_one(self) -> Log:
        """Counted from 1. If the loss begins at step 0, every step moves up by one."""
        if 0 not in self.curves["loss"]:
            return self.without_step_zero()
        shifted = self.renumbered({step: step + 1 for step in self.steps()})
        return replace(shifted, notes=[*self.notes, "A log that begins at step 0 is counted from 1."])


def from_rows(all_rows: Iterable[Row]) -> Log:
    """Raises `LogError` if the rows are not those of one run, with one value of the loss for each step."""
    with_values = (row for row in all_rows if row.keys() - {"step", "epoch", SOURCE})
    rows = list(itertools.islice(with_values, MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise LogError(f"it has more rows than the limit of {MAX_ROWS:,}. Cut it short")
    loss_rows = [row for row in rows if "loss" in row]
    _check_one_run(loss_rows)

    notes: set[str] = set()
    counted = not any("step" in row for row in loss_rows)
    if counted:
        rows = _with_counted_steps(rows, notes)
    elif not all("step" in row for row in loss_rows):
        raise LogError("some of its losses have a step and others none. Keep one kind of line")
    rows = [row for row in rows if "step" in row]
    for row in rows:
        if not (row["step"].is_integer() and 0 <= row["step"] < 1e12):
            raise LogError(f"its step {row['step']:g} is not a whole number from 0")

    curves = _curves(rows, notes)
    epochs = curves.pop("epoch", {})
    _restore_hidden_nans(curves, notes)
    return Log(curves, sorted(notes), counted, epochs, {name: _resolution(curve) for name, curve in curves.items()})


def _check_one_run(loss_rows: list[Row]) -> None:
    if not loss_rows:
        raise NoLossError("no training loss was found in it")
    if len({row.get(SOURCE) for row in loss_rows}) > 1:
        raise LogError("it holds the losses of several runs or ranks. Keep those of one")
    if _restarts_each_epoch(loss_rows):
        raise LogError("its steps begin again in each epoch. Log the global step")


def _restarts_each_epoch(rows: list[Row]) -> bool:
    rows = [row for row in rows if "step" in row and "epoch" in row]
    goes_back = any(
        after["step"] <= before["step"] and after["epoch"] >= before["epoch"] + 1
        for before, after in itertools.pairwise(rows)
    )
    return goes_back and len({row["step"] for row in rows}) < len(rows)


def _with_counted_steps(rows: list[Row], notes: set[str]) -> list[Row]:
    """Each loss is a step. A row that is printed twice counts once, and an epoch that goes back marks a resume."""
    notes.add("A log names no steps, so its lines are counted.")
    kept: list[Row] = []
    for row in rows:
        if kept and "epoch" in row and row | {"step": kept[-1]["step"]} == kept[-1]:
            continue
        if kept and row.get("epoch", math.inf) < kept[-1].get("epoch", 0):
            notes.add(_REPEATED)
            kept = [earlier for earlier in kept if earlier.get("epoch", 0) < row["epoch"]]
        step = kept[-1]["step"] if kept else 0.0
        kept.append(row | {"step": step + 1 if "loss" in row else step})
    return kept


def _curves(rows: list[Row], notes: set[str]) -> dict[str, Curve]:
    curves = {}
    for name in SPELLINGS:
        points = [(int(row["step"]), row[name]) for row in rows if name in row]
        if not points or name == "step":
            continue
        curve = _without_repeats(points, notes)
        if name == "loss":  # a later line for the same step may be another rank's, or a retry's. Neither undoes a NaN
            curve |= {step: loss for step, loss in points if not math.isfinite(loss)}
        curves[name] = dict(sorted(curve.items()))
    return curves


def _without_repeats(points: list[tuple[int, float]], notes: set[str]) -> Curve:
    """Where a step comes again, the run was resumed, and what it had logged from that step on is dropped."""
    if len(dict(points)) == len(points):
        return dict(points)
    kept: list[tuple[int, float]] = []
    for step, value in points:
        while kept and kept[-1][0] >= step:
            notes.add(_REPEATED)
            kept.pop()
        kept.append((step, value))
    return dict(kept)


def _restore_hidden_nans(curves: dict[str, Curve], notes: set[str]) -> None:
    losses = curves["loss"]
    for step, loss in losses.items():
        if loss == 0 and not math.isfinite(curves.get("grad_norm", {}).get(step, 0)):
            losses[step] = math.nan
            notes.add("A loss of 0 beside a gradient norm that is not finite is read as NaN, which Trainer logs as 0.")
    if not any(losses.values()):
        raise LogError("its loss is 0 throughout, which is how Trainer logs NaN")


def _resolution(curve: Curve) -> float:
    """Whole numbers and halves are likelier exact than rounded, so it is never taken for coarser than a hundredth."""
    places = (int(Decimal(repr(value)).as_tuple().exponent) for value in curve.values() if math.isfinite(value))
    return 10.0 ** min([-2, *itertools.islice(places, 1000)])
