"""Early in a run, each point is held to a band of its own, since healthy runs have not yet had time to part."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from runner.judge.logs.difference import Difference, Steps, scatter
from runner.judge.logs.tolerances import Tolerance
from runner.judge.logs.windows import REPEAT_FACTOR, STANDARD_ERRORS
from runner.store.attempt import Array

CLOSE_STEPS = 10  # until then the band does not grow

_LAST_STEP = 100
_SCATTERS = 5.0
_POINTS_FOR_NOISE = 30
_IN_A_ROW = 5
_VERY_FAR = 5.0  # bands
_POINTS_AT_THE_START = 3
_SAME_START = 3e-4  # the most that rounding moves the first loss of a large model
_ANOTHER_START = 1.2e-3  # more than it moves that of even a tiny model in bf16
_AT_LN_2 = 2e-3  # in bf16 it is 0.6914


def bands(difference: Difference, tolerance: Tolerance, loss: Difference, repeats: Sequence[Difference]) -> Array:
    """A band for each point up to step 100. `loss` is the same runs' difference in the training loss."""
    stop = _points(difference)
    steps = difference.steps[:stop]
    with_many_points = loss if tolerance.is_evaluation else difference
    noise = scatter(with_many_points.relative[_points(with_many_points) // 2 : _points(with_many_points)])
    ramp = ((steps - CLOSE_STEPS) / (_LAST_STEP - CLOSE_STEPS)).clip(0, 1)
    drift = ramp * (tolerance.early_drift * _typical_move(difference, stop) + STANDARD_ERRORS * noise)
    growth = np.sqrt(steps / CLOSE_STEPS).clip(min=1)
    if tolerance.by_hand is not None:
        return np.asarray(math.log1p(tolerance.by_hand) * growth + drift)
    least = tolerance.early * growth
    # In half precision a token can go to another expert, so some healthy runs scatter from their first update on.
    # That builds up over some steps. A difference that comes all at once gets no more room.
    own_noise = _SCATTERS * np.minimum(
        scatter(with_many_points.relative[:_POINTS_FOR_NOISE]), _furthest_before(with_many_points, steps)
    )
    if steps.size and steps[0] > 1:  # nothing is known of the steps before the first point
        own_noise[0] = own_noise.max()
    noise_allowed = np.minimum(own_noise, tolerance.early_noise * least)
    widths: Array = least + noise_allowed + drift + difference.rounding[:stop]
    for repeat in repeats:
        # The most that it has differed by up to twice each step, since some runs part sooner than others.
        reached = np.maximum(2 * steps, CLOSE_STEPS) + 1
        widths = np.maximum(widths, REPEAT_FACTOR * _furthest_before(repeat, reached))
    return widths


def _typical_move(difference: Difference, stop: int) -> Array:
    """By what share the expected curve moves from one point to the next, around each of the first points."""
    expected = pd.Series(difference.expected[:stop])
    moves = expected.diff().abs().rolling(21, center=True, min_periods=1).median().fillna(0)
    return (moves / expected.abs().clip(difference.least_scale)).to_numpy()


def _points(difference: Difference) -> int:
    return int(np.searchsorted(difference.steps, _LAST_STEP, side="right"))


def _furthest_before(difference: Difference, steps: Steps) -> Array:
    """For each of those steps, the largest difference at any earlier one."""
    points = np.searchsorted(difference.steps, steps)
    so_far = np.maximum.accumulate(np.abs(np.concatenate([[0.0], difference.relative[: points.max(initial=0)]])))
    furthest: Array = so_far[points]
    return furthest


def excess(difference: Difference, tolerance: Tolerance, widths: Array) -> Array:
    """Each of those points' difference over its band."""
    over: Array = np.abs(difference.relative[: len(widths)]) / widths
    if tolerance.spiky_after is None or not len(over):
        return over
    # Once it is spiky, a curve must be outside five times in a row, or very far outside.
    held = sliding_window_view(np.pad(over, _IN_A_ROW - 1), _IN_A_ROW).min(axis=-1)
    in_a_row = sliding_window_view(held, _IN_A_ROW).max(axis=-1)
    steps = difference.steps[: len(widths)]
    counts_alone = (steps <= tolerance.spiky_after) | ((steps <= CLOSE_STEPS) & (over > _VERY_FAR))
    return np.where(counts_alone, over, in_a_row)


def stay_close(loss: Difference, tolerance: Tolerance) -> bool:
    """Whether the first losses are all within the least band, with nothing added for their scatter."""
    points = max(1, int(np.searchsorted(loss.steps, CLOSE_STEPS, side="right")))
    least = max(tolerance.early, tolerance.by_hand or 0.0) + loss.rounding[:points]
    return bool((np.abs(loss.relative[:points]) <= least).all())


def first_telling_point(loss: Difference) -> int:
    """The first point whose loss depends on the data. DPO begins at ln 2 whatever it is given, and RL at 0."""
    first = loss.expected[:CLOSE_STEPS]
    is_fixed = (np.abs(first - math.log(2)) < _AT_LN_2) | (first == 0)
    return int(is_fixed.argmin())


def first_loss_differs(loss: Difference) -> bool:
    """Whether the loss at step 1 differs by more than rounding explains."""
    return bool(
        loss.steps[0] == 1
        and first_telling_point(loss) == 0
        and abs(loss.relative[0]) > _ANOTHER_START + loss.rounding[0]
    )


def differs_at_the_start(loss: Difference, tolerance: Tolerance, over: Array) -> bool:
    """Whether the points that are outside are explained by a first loss that differs, as with another seed."""
    if not len(over):
        return False
    point = first_telling_point(loss)
    first = abs(loss.relative[point]) - loss.rounding[point]
    is_close_to_the_start = loss.steps[: len(over)] <= CLOSE_STEPS
    is_close_to_the_start[:_POINTS_AT_THE_START] = True
    if first_loss_differs(loss):  # then their scatter is no noise of rounding, and excuses nothing
        return bool((over > 1).any()) or not stay_close(loss, tolerance)
    if first > _ANOTHER_START:
        return bool((over > 1).any())
    return bool(first > _SAME_START and (over[is_close_to_the_start] > 1).any())
