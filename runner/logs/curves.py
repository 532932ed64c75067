"""Turns a log's table into curves by step."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from array import array
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

from . import ranks, repeated_steps, sample_counts, series
from .errors import LogError
from .log import Curve, Log
from .names import COUNTERS, is_a_loss_or_norm
from .options import Options
from .table import LAST_STEP, Column, Table

_COARSEST_PLACE = -2  # whole numbers and halves are likelier exact than rounded
_POINTS_FOR_RESOLUTION = 1000


def from_table(table: Table, options: Options) -> Log:
    """Raises `LogError` if the table is not that of one run."""
    table = series.with_evaluations_apart(series.without_summaries(table), options)
    chosen = series.choose(table, options)
    loss_rows = table.columns[chosen["loss"][0]].rows
    runs = table.labels.get("run")
    if runs and len({runs.get(row) for row in loss_rows}) > 1:
        raise LogError("it holds the losses of several runs. Keep those of one")
    of_ranks = [_of_one_rank(part, chosen, options) for part in ranks.split(table, loss_rows)]
    log = ranks.merged(of_ranks) if len(of_ranks) > 1 else of_ranks[0]
    has_gradients = "grad_norm" in log.curves and any(norm > 0 for norm in log.curves["grad_norm"].values)
    if not any(log.curves["loss"].values) and not has_gradients:
        raise LogError("its loss is 0 throughout, which is how Trainer logs NaN. If it is 0, log the gradient norm too")
    log = sample_counts.in_steps(log)

    counters = [name for counter in COUNTERS for name in chosen.get(counter, [])]
    counters += [options.series["rank"]] if "rank" in options.series and "rank" in table.labels else []
    used = {*log.names.values(), *counters}
    unjudged = [name for name in (*table.columns, *table.other_names) if name not in used]
    return replace(log, counters=counters, unjudged=unjudged)


def _of_one_rank(table: Table, chosen: dict[str, list[str]], options: Options) -> Log:
    names = {measure: found[0] for measure, found in chosen.items() if found[0] in table.columns}
    loss = table.columns[names["loss"]]
    epoch = table.columns.get(names.get("epoch", ""))
    step_columns = [table.columns[name] for name in chosen.get("step", []) if name in table.columns]
    notes = []
    steps = _logged_steps(table.length, loss, step_columns)
    counted = steps is None
    if steps is None:
        steps = _counted_steps(table.length, loss, _by_row(epoch))
        notes.append("A log names no steps, so its lines are counted.")
    all_ascend = _ascends(steps)
    if not (counted or all_ascend or _ascends(_at(steps, loss.rows))):
        continued = repeated_steps.count_on_through_epochs(steps, loss, _by_row(epoch))
        if continued:
            steps = array("q", continued)
            notes.append(repeated_steps.EPOCHS)

    # What comes before any step or loss is a setting, such as the `lr` of a printed config.
    first_row = min(column.rows[0] for column in (loss, *step_columns))
    curves = {}
    resolution = {}
    no_unit = []
    for measure, name in names.items():
        if measure == "step":
            continue
        column = table.columns[name]
        if not measure.startswith("eval_loss"):
            column = _from_row(column, first_row)
        if not column.rows:
            continue
        curve, note = _curve(_at(steps, column.rows), column.values, all_ascend, keep_nans=is_a_loss_or_norm(measure))
        if note and measure == "loss":
            notes.append(note)
        resolution[measure] = _resolution(column.values)
        found = options.meaning(name)
        if found and found.unit:
            curve = Curve(curve.steps, array("d", map(found.unit.__mul__, curve.values)))
        elif measure.endswith(("_time", "_memory", "_throughput")):
            no_unit.append(measure)
        curves[measure] = curve
    epochs = curves.pop("epoch", None)
    names = {measure: names[measure] for measure in curves}
    log = Log(curves, names=names, no_unit=no_unit, notes=notes, counted=counted, epochs=epochs, resolution=resolution)
    return _with_hidden_nans(log)


def _from_row(column: Column, row: int) -> Column:
    start = bisect.bisect_left(column.rows, row)
    return Column(column.rows[start:], column.values[start:]) if start else column


def _by_row(column: Column | None) -> dict[int, float]:
    return dict(zip(column.rows, column.values, strict=True)) if column else {}


def _ascends(steps: Sequence[int]) -> bool:
    return isinstance(steps, range) or all(map(operator.lt, steps, itertools.islice(steps, 1, None)))


def _at(steps: Sequence[int], rows: Sequence[int]) -> Sequence[int]:
    return steps if len(rows) == len(steps) else array("q", map(steps.__getitem__, rows))


def _logged_steps(length: int, loss: Column, step_columns: list[Column]) -> Sequence[int] | None:
    """The step of each row, or None if the losses have none. A row that names none has the one before it."""
    if step_columns and len(step_columns[0].rows) == length:
        return _whole_numbers(step_columns[0].values)
    counters = [_by_row(column) for column in step_columns]
    of_the_loss = next((counter for counter in counters if not counter.keys().isdisjoint(loss.rows)), None)
    if of_the_loss is None:
        return None
    known = dict(of_the_loss)
    for counter in counters:
        # A tracker's own `_step` counts its rows, so another counter fills gaps only if it never disagrees.
        if all(counter[row] == of_the_loss[row] for row in counter.keys() & of_the_loss.keys()):
            known = counter | known
    if any(row not in known for row in loss.rows):
        raise LogError("some of its losses have a step and others none. Keep one kind of line")
    steps = array("d")
    for row in range(length):
        steps.append(known.get(row, steps[-1] if steps else 0.0))
    return _whole_numbers(steps)


def _whole_numbers(steps: Sequence[float]) -> Sequence[int]:
    if isinstance(steps, range):
        return steps
    if all(map(float.is_integer, steps)) and min(steps) >= 0 and max(steps) < LAST_STEP:
        return array("q", map(int, steps))
    wrong = next(step for step in steps if not (step.is_integer() and 0 <= step < LAST_STEP))
    raise LogError(f"its step {wrong:g} is not a whole number from 0")


def _counted_steps(length: int, loss: Column, epochs: dict[int, float]) -> Sequence[int]:
    """Each loss is a step. A line that is printed twice counts once, and an epoch that goes back marks a resume."""
    losses = _by_row(loss)
    kept_epochs: list[float] = []
    epochs_are_exact = not all(epoch.is_integer() for epoch in epochs.values())
    last_line = None
    steps = array("q")
    for row in range(length):
        if row in losses:
            line = (epochs.get(row), repr(losses[row]))
            epoch = epochs.get(row, kept_epochs[-1] if kept_epochs else 0.0)
            if kept_epochs and epoch < kept_epochs[-1]:
                del kept_epochs[bisect.bisect_left(kept_epochs, epoch) :]
            if line != last_line or row not in epochs or not epochs_are_exact:
                kept_epochs.append(epoch)
            last_line = line
        steps.append(len(kept_epochs))
    return steps


def _curve(
    steps: Sequence[int], values: Sequence[float], known_to_ascend: bool, keep_nans: bool
) -> tuple[Curve, str | None]:
    if known_to_ascend or _ascends(steps):
        return Curve(steps, values if isinstance(values, array) else array("d", values)), None
    points, note = repeated_steps.one_value_for_each_step(steps, values)
    if keep_nans:  # a later line for the same step may be another rank's, or a retry's. Neither undoes a NaN
        points |= {step: value for step, value in zip(steps, values, strict=True) if not math.isfinite(value)}
    return Curve.of(points), note


def _with_hidden_nans(log: Log) -> Log:
    overflowed = log.curves["grad_norm"].non_finite() if "grad_norm" in log.curves else {}
    losses = log.curves["loss"].points() if overflowed else {}
    hidden = {step: math.nan for step in overflowed if losses.get(step) == 0}
    if not hidden:
        return log
    note = "A loss of 0 beside a gradient norm that is not finite is read as NaN, which Trainer logs as 0."
    return log.with_curve("loss", Curve.of(losses | hidden)).with_note(note)


def _resolution(values: Sequence[float]) -> float:
    """The last decimal place that is shown."""
    sample = values[:: max(1, len(values) // _POINTS_FOR_RESOLUTION)]
    places = (int(Decimal(repr(value)).as_tuple().exponent) for value in sample if math.isfinite(value))
    return 10.0 ** min([_COARSEST_PLACE, *places])
