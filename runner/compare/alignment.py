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
    """What only the first has stays in it, so that a second log which stops short cannot pass."""
    first, second = _by_calls(first, second), _by_calls(second, first)
    first, second = _numbered(first, second), _numbered(second, first)
    first, second = _from_one(first, second), _from_one(second, first)
    if _spacing(first) != _spacing(second):
        first, second = _at_one_interval(first, second)
    ours, theirs = second.curves["loss"].keys(), first.curves["loss"].keys()
    if not ours & theirs:
        raise UsageError("The logs have no step in common. Compare two that cover the same steps of the same job.")
    notes = list(dict.fromkeys([*first.notes, *second.notes]))
    if between := [step for step in ours - theirs if step < max(theirs)]:
        notes.append(f"{len(between):,} of the second log's steps are not in the first, and are not judged.")
    shared = first.curves.keys() & second.curves.keys()
    if lacking := first.curves.keys() - shared:
        notes.append(f"The second log has no {' or '.join(sorted(lacking))}.")
    resolution = {name: max(first.resolution[name], second.resolution[name]) for name in shared}
    return replace(first, notes=notes, resolution=resolution), replace(second, notes=notes)


def _numbered(log: Log, other: Log) -> Log:
    """Lines that were counted take the other log's steps, in order."""
    if not log.counted:
        return log
    own, steps = list(log.curves["loss"]), list(other.curves["loss"])
    for number, (ours, theirs) in enumerate(zip(own, steps, strict=False), start=1):
        epochs = log.epochs.get(ours), other.epochs.get(theirs)
        if epochs[0] is not None and epochs[1] is not None and not math.isclose(epochs[0], epochs[1], **_EPOCHS_AGREE):
            raise UsageError(
                f"A log names no steps, and its loss number {number} is at epoch {epochs[0]:g} where the other's is at "
                f"{epochs[1]:g}. Compare the trainer_state.json files, or log at the same interval."
            )
    if other.counted:
        return log
    steps += [steps[-1] + _spacing(other) * more for more in range(1, len(own) - len(steps) + 1)]
    return log.renumbered(dict(zip(own, steps, strict=False)))


def _from_one(log: Log, other: Log) -> Log:
    """In 0, 10, 20 beside 10, 20, the first is a step too many, and not another way to count."""
    shifts = 0 not in log.curves["loss"] or _spacing(log) == 1 or min(other.curves["loss"]) <= 1
    return (
        log.from_step_one() if shifts else log.renumbered({at: at for one in log.curves.values() for at in one if at})
    )


def _spacing(log: Log) -> int:
    steps = list(log.curves["loss"])
    gaps = Counter(after - before for before, after in pairwise(steps))
    return max(gaps, key=lambda gap: (gaps[gap], gap), default=max(1, steps[0]))


def _by_calls(log: Log, other: Log) -> Log:
    """A tracker's own Step counts the calls to it."""
    steps = list(log.curves["loss"])
    if steps != list(range(len(other.curves["loss"]))) or _spacing(other) == 1:
        return log
    return replace(log, counted=True, notes=[*log.notes, "A log's steps count its rows, so it takes the other's."])


def _at_one_interval(first: Log, second: Log) -> tuple[Log, Log]:
    """Some loops log the mean loss since their last line, as Trainer does. The reading that fits better is taken."""
    every = math.lcm(_spacing(first), _spacing(second))

    def misfit(pair: tuple[Log, Log]) -> float:
        one, other = (log.curves["loss"] for log in pair)
        return sum(gap for step in one if math.isfinite(gap := abs(one[step] - other.get(step, math.nan))))

    pair = min(((_thinned(first, every, mean), _thinned(second, every, mean)) for mean in (False, True)), key=misfit)
    if len(pair[0].curves["loss"]) < min(_FEWEST_POINTS, *(len(log.curves["loss"]) for log in (first, second))):
        raise UsageError(f"The logs meet only every {every} steps, which leaves too few. Log at the same interval.")
    return pair


def _thinned(log: Log, every: int, mean: bool) -> Log:
    losses, spacing = log.curves["loss"], _spacing(log)
    curves = {
        name: {at: one[at] for at in one if at % every == 0 or name == "eval_loss" or not math.isfinite(one[at])}
        for name, one in log.curves.items()
    }
    for step in curves["loss"] if mean else ():
        window = [losses[at] for at in range(step, step - every, -spacing) if at in losses]
        curves["loss"][step] = sum(window) / len(window)
    note = f"The logs are compared every {every} steps{', with the finer loss averaged in between' * mean}."
    return replace(log, curves=curves, notes=[*log.notes, note])
