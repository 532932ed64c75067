"""Brings two logs to the same steps."""

from __future__ import annotations

import math
from array import array
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from runner.errors import UsageError
from runner.logs.log import Curve, Log

_FEWEST_POINTS = 3
_SEARCHED = 1000  # points at the start of a log
_EPOCHS_AGREE = {"abs_tol": 0.011, "rel_tol": 2e-3}  # Trainer prints two places, or four digits
_OF_EACH_STEP = ("loss", "mean_rank_loss", "grad_norm")


def align(first: Log, second: Log) -> tuple[Log, Log]:
    """Both logs, numbered alike and at one interval. Raises `UsageError` if they have too little in common.

    Steps that only the first has stay in it, so that a second log which stops short cannot pass.
    """
    for adjust in (_recognise_row_numbers, _take_the_others_steps, _count_from_one, _without_an_extra_first_step):
        first, second = adjust(first, second), adjust(second, first)
    if first.interval != second.interval:
        first, second = _at_one_interval(first, second)
    if first.steps != second.steps and not np.isin(_steps(first), _steps(second)).any():
        raise UsageError("The logs have no step in common. Compare two that cover the same steps of the same job.")
    notes = list(dict.fromkeys([*first.notes, *second.notes]))
    return replace(first, notes=notes), replace(second, notes=notes)


def _steps(log: Log) -> NDArray[np.int64]:
    return np.fromiter(log.steps, np.int64, len(log.steps))


def _curve(steps: ArrayLike, values: ArrayLike) -> Curve:
    as_bytes = np.asarray(steps, np.int64).tobytes(), np.asarray(values, np.float64).tobytes()
    return Curve(array("q", as_bytes[0]), array("d", as_bytes[1]))


def _only(curve: Curve, kept: NDArray[np.bool_]) -> Curve:
    return _curve(np.asarray(curve.steps)[kept], np.asarray(curve.values)[kept])


def _recognise_row_numbers(log: Log, other: Log) -> Log:
    """A tracker's own Step column counts the calls to it, and not the training steps."""
    counts_rows = log.steps[0] == 0 and log.steps[-1] == len(log.steps) - 1 == len(other.steps) - 1
    if not counts_rows or other.interval == 1:
        return log
    return replace(log, counted=True).with_note("A log's steps count its rows, so it takes the other's.")


def _take_the_others_steps(log: Log, other: Log) -> Log:
    """A log whose rows were counted takes the other log's steps, in order."""
    if not log.counted:
        return log
    _check_epochs(log, other)
    if other.counted:
        return log
    numbers = _steps(log)
    beyond = other.steps[-1] + other.interval * np.arange(1, len(numbers) - len(other.steps) + 1)
    steps = np.concatenate([_steps(other), beyond])
    curves = {}
    for name, curve in log.curves.items():
        with_a_loss = _only(curve, np.isin(curve.steps, numbers))
        if with_a_loss.steps:
            curves[name] = _curve(steps[np.searchsorted(numbers, with_a_loss.steps)], with_a_loss.values)
    return replace(log, curves=curves)


def _check_epochs(log: Log, other: Log) -> None:
    if log.epochs is None or other.epochs is None:
        return
    epochs, other_epochs = log.epochs.points(), other.epochs.points()
    for number, (step, other_step) in enumerate(zip(log.steps, other.steps, strict=False), start=1):
        epoch = epochs.get(step)
        other_epoch = other_epochs.get(other_step)
        if epoch is not None and other_epoch is not None and not math.isclose(epoch, other_epoch, **_EPOCHS_AGREE):
            raise UsageError(
                f"A log names no steps, and its loss number {number} is at epoch {epoch:g} where the other's is at "
                f"{other_epoch:g}. Compare the trainer_state.json files, or log at the same interval."
            )


def _count_from_one(log: Log, other: Log) -> Log:
    """In 0, 10, 20 beside 10, 20, the first is a step too many, and not another way to count."""
    if log.steps[0] == 0 and len(log.steps) > 1 and log.interval != 1 and other.steps[0] > 1:
        return _without_step(log, 0)
    if log.steps[0] > 1 and other.steps[0] == 0 and log.interval == other.interval == 1 and log.format == other.format:
        return log.one_step_later()  # it was resumed, so it does not show that it counts from 0
    return log.from_step_one()


def _without_step(log: Log, step: int) -> Log:
    curves = dict(log.curves)
    for name in curves.keys() & _OF_EACH_STEP:
        curve = curves[name]
        curves[name] = _only(curve, (np.asarray(curve.steps) != step) | ~np.isfinite(curve.values))
    return replace(log, curves={name: curve for name, curve in curves.items() if curve.steps})


def _without_an_extra_first_step(log: Log, other: Log) -> Log:
    """With `logging_first_step`, Trainer's next loss is the mean of one step fewer, which is undone here."""
    has_an_extra_step = len(log.steps) > 1 and log.steps[0] == 1 and other.steps[0] > 1
    if not has_an_extra_step or log.steps[1] not in other.steps[:_SEARCHED] or log.interval == 1:
        return log
    first, second = log.curves["loss"].values[:2]
    steps = log.steps[1]
    together = (first + (steps - 1) * second) / steps
    others = other.curves["loss"].values[: other.steps.index(steps) + 1]
    if not abs(together - sum(others) / len(others)) < abs(second - others[-1]):  # it holds single steps, and no means
        return _without_step(log, 1)
    log = _without_step(log, 1)
    return log.with_curve("loss", Curve(log.steps, array("d", [together, *log.curves["loss"].values[1:]])))


def _at_one_interval(first: Log, second: Log) -> tuple[Log, Log]:
    """Some loops log the mean loss since their last line, as Trainer does. The reading that fits better is taken."""
    interval = math.lcm(first.interval, second.interval)
    shared = np.intersect1d(_steps(first), _steps(second))
    if len(shared) < min(_FEWEST_POINTS, len(first.steps), len(second.steps)):
        raise UsageError(f"The logs meet at only {len(shared)} steps, which is too few. Log at the same interval.")
    # Where one log has ended, the other keeps a step in each interval, so that it is still seen to go on.
    kept = np.union1d(shared, np.arange(shared[-1], max(first.steps[-1], second.steps[-1]) + 1, interval))
    kept = np.union1d(kept, np.arange(shared[-1], -1, -interval))
    readings = [
        (_thinned(first, kept, interval, mean), _thinned(second, kept, interval, mean)) for mean in (False, True)
    ]
    return min(readings, key=lambda pair: _distance(*pair))


def _distance(first: Log, second: Log) -> float:
    _, in_first, in_second = np.intersect1d(_steps(first), _steps(second), return_indices=True)
    with np.errstate(invalid="ignore"):
        gaps = np.asarray(first.curves["loss"].values)[in_first] - np.asarray(second.curves["loss"].values)[in_second]
    return float(np.abs(gaps[np.isfinite(gaps)]).sum())


def _thinned(log: Log, kept: NDArray[np.int64], interval: int, mean: bool) -> Log:
    """Keeps those steps, and every NaN. With `mean`, a loss stands for those that are dropped before it."""
    curves = dict(log.curves)
    for name in curves.keys() & _OF_EACH_STEP:
        steps, values = np.asarray(curves[name].steps), np.array(curves[name].values)
        is_kept = np.isin(steps, kept) | ~np.isfinite(values)
        if mean and name != "grad_norm":
            values[is_kept] = _means_up_to(np.flatnonzero(is_kept), steps, values, interval)
        curves[name] = _curve(steps[is_kept], values[is_kept])
    note = f"The logs are compared every {interval} steps"
    if mean:
        note += ", with the finer loss averaged in between"
    return replace(log, curves={name: curve for name, curve in curves.items() if curve.steps}).with_note(f"{note}.")


def _means_up_to(
    points: NDArray[np.int64], steps: NDArray[np.int64], losses: NDArray[np.float64], interval: int
) -> list[float]:
    """For each of those points, the mean since the one before. A loss weighs as many steps as it stands for."""
    weights = np.diff(steps, prepend=0)
    weights[0] = min(weights[0], weights[min(1, len(weights) - 1)])  # the log may begin after a resume
    within_the_interval = np.searchsorted(steps, steps[points] - interval, side="right")
    starts = np.maximum(np.concatenate([[0], points[:-1] + 1]), within_the_interval)
    weighted = losses * weights
    return [
        float(weighted[start:stop].sum() / weights[start:stop].sum())
        for start, stop in zip(starts, points + 1, strict=True)
    ]
