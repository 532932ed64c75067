"""Brings two logs to the same steps."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from itertools import pairwise

from runner.errors import UsageError
from runner.logs.curves import Log

_FEWEST_POINTS = 3
_EPOCHS_AGREE = {"abs_tol": 0.011, "rel_tol": 2e-3}  # Trainer prints two places, or four digits


def align(first: Log, second: Log) -> tuple[Log, Log]:
    """Both logs, numbered alike and at one interval. Raises `UsageError` if they have too little in common.

    Steps that only the first has stay in it, so that a second log which stops short cannot pass.
    """
    for adjust in (_recognise_row_numbers, _take_the_others_steps, _count_from_one):
        first, second = adjust(first, second), adjust(second, first)
    if _interval(first) != _interval(second):
        first, second = _at_one_interval(first, second)
    if not first.curves["loss"].keys() & second.curves["loss"].keys():
        raise UsageError("The logs have no step in common. Compare two that cover the same steps of the same job.")
    notes = _notes(first, second)
    shared = first.curves.keys() & second.curves.keys()
    resolution = {name: max(first.resolution[name], second.resolution[name]) for name in shared}
    return replace(first, notes=notes, resolution=resolution), replace(second, notes=notes)


def _notes(first: Log, second: Log) -> list[str]:
    notes = list(dict.fromkeys([*first.notes, *second.notes]))
    first_steps = first.curves["loss"].keys()
    last_step = max(first_steps)
    if unmatched := [step for step in second.curves["loss"].keys() - first_steps if step < last_step]:
        notes.append(f"{len(unmatched):,} of the second log's steps are not in the first, and are not judged.")
    if missing := first.curves.keys() - second.curves.keys():
        notes.append(f"The second log has no {' or '.join(sorted(missing))}.")
    return notes


def _recognise_row_numbers(log: Log, other: Log) -> Log:
    """A tracker's own Step column counts the calls to it, and not the training steps."""
    steps = list(log.curves["loss"])
    if steps != list(range(len(other.curves["loss"]))) or _interval(other) == 1:
        return log
    return replace(log, counted=True, notes=[*log.notes, "A log's steps count its rows, so it takes the other's."])


def _take_the_others_steps(log: Log, other: Log) -> Log:
    """A log whose rows were counted takes the other log's steps, in order."""
    if not log.counted:
        return log
    _check_epochs(log, other)
    if other.counted:
        return log
    numbers = list(log.curves["loss"])
    steps = list(other.curves["loss"])
    interval = _interval(other)
    while len(steps) < len(numbers):
        steps.append(steps[-1] + interval)
    return log.renumbered(dict(zip(numbers, steps, strict=False)))


def _check_epochs(log: Log, other: Log) -> None:
    in_order = zip(log.curves["loss"], other.curves["loss"], strict=False)
    for number, (step, other_step) in enumerate(in_order, start=1):
        epoch = log.epochs.get(step)
        other_epoch = other.epochs.get(other_step)
        if epoch is not None and other_epoch is not None and not math.isclose(epoch, other_epoch, **_EPOCHS_AGREE):
            raise UsageError(
                f"A log names no steps, and its loss number {number} is at epoch {epoch:g} where the other's is at "
                f"{other_epoch:g}. Compare the trainer_state.json files, or log at the same interval."
            )


def _count_from_one(log: Log, other: Log) -> Log:
    """In 0, 10, 20 beside 10, 20, the first is a step too many, and not another way to count."""
    has_an_extra_step = 0 in log.curves["loss"] and _interval(log) != 1 and min(other.curves["loss"]) > 1
    return log.without_step_zero() if has_an_extra_step else log.from_step_one()


def _interval(log: Log) -> int:
    """The commonest number of steps from one loss to the next."""
    steps = list(log.curves["loss"])
    gaps = Counter(after - before for before, after in pairwise(steps))
    return max(gaps, key=lambda gap: (gaps[gap], gap), default=max(1, steps[0]))


def _at_one_interval(first: Log, second: Log) -> tuple[Log, Log]:
    """Some loops log the mean loss since their last line, as Trainer does. The reading that fits better is taken."""
    interval = math.lcm(_interval(first), _interval(second))
    readings = [(_thinned(first, interval, mean), _thinned(second, interval, mean)) for mean in (False, True)]
    best = min(readings, key=lambda pair: _distance(*pair))
    if len(best[0].curves["loss"]) < min(_FEWEST_POINTS, len(first.curves["loss"]), len(second.curves["loss"])):
        raise UsageError(f"The logs meet only every {interval} steps, which leaves too few. Log at the same interval.")
    return best


def _distance(first: Log, second: Log) -> float:
    gaps = [abs(loss - second.curves["loss"].get(step, math.nan)) for step, loss in first.curves["loss"].items()]
    return sum(gap for gap in gaps if math.isfinite(gap))


def _thinned(log: Log, interval: int, mean: bool) -> Log:
    """Keeps every `interval`th step, every evaluation and every NaN. With `mean`, a loss stands for those dropped."""
    curves = {}
    for name, curve in log.curves.items():
        curves[name] = {
            step: value
            for step, value in curve.items()
            if step % interval == 0 or name == "eval_loss" or not math.isfinite(value)
        }
    note = f"The logs are compared every {interval} steps"
    if mean:
        note += ", with the finer loss averaged in between"
        losses = log.curves["loss"]
        own_interval = _interval(log)
        for step in curves["loss"]:
            window = [losses[earlier] for earlier in range(step, step - interval, -own_interval) if earlier in losses]
            curves["loss"][step] = sum(window) / len(window)
    return replace(log, curves=curves, notes=[*log.notes, f"{note}."])
