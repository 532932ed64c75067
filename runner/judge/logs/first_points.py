"""Early in a run, each point is held to a band of its own, since healthy runs have not yet had time to part."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from runner.judge.logs.difference import Difference, scatter
from runner.judge.logs.tolerances import Tolerance
from runner.judge.logs.windows import REPEAT_FACTOR, STANDARD_ERRORS
from runner.judge.noise import TINY
from runner.store.attempt import Array

CLOSE_STEPS = 10  # until then healthy runs do not part at all
_ANOTHER_START = 1.2e-3  # more than rounding moves the first loss of even a tiny model in bf16

_LAST_STEP = 100
_IN_A_ROW = 3
_VERY_FAR = 5.0
_SAME_START = 3e-4  # the most that rounding moves the first loss of a large model


def bands(difference: Difference, tolerance: Tolerance, repeats: Sequence[Difference]) -> Array:
    """A band for each point up to step 100."""
    stop = int(np.searchsorted(difference.steps, _LAST_STEP, side="right"))
    steps = difference.steps[:stop]
    ramp = ((steps - CLOSE_STEPS) / (_LAST_STEP - CLOSE_STEPS)).clip(0, 1)
    expected = pd.Series(difference.expected[:stop])
    move = expected.diff().abs().rolling(21, center=True, min_periods=1).median().fillna(0) / expected.abs().clip(TINY)
    drift = tolerance.early_drift * move.to_numpy() + STANDARD_ERRORS * scatter(difference.relative[stop // 2 : stop])
    growth = np.sqrt(steps / CLOSE_STEPS).clip(min=1)
    if tolerance.by_hand is not None:
        return np.asarray(math.log1p(tolerance.by_hand) * growth + ramp * drift)
    widths: Array = tolerance.early * growth + ramp * drift + difference.rounding[:stop]
    for repeat in repeats:
        # The most that it has differed by up to twice each step, since some runs part sooner than others.
        so_far = np.maximum.accumulate(np.abs(np.concatenate([[0.0], repeat.relative[: 2 * _LAST_STEP]])))
        reached = np.searchsorted(repeat.steps, np.maximum(2 * steps, CLOSE_STEPS), side="right")
        widths = np.maximum(widths, REPEAT_FACTOR * so_far[reached.clip(max=len(so_far) - 1)])
    return widths


def excess(difference: Difference, tolerance: Tolerance, widths: Array) -> Array:
    """Each of those points' difference over its band."""
    over: Array = np.abs(difference.relative[: len(widths)]) / widths
    if not tolerance.is_spiky or not len(over):
        return over
    # After its first two steps, a spiky curve must be outside three times in a row, or very far outside.
    held = sliding_window_view(np.pad(over, _IN_A_ROW - 1), _IN_A_ROW).min(axis=-1)
    in_a_row = sliding_window_view(held, _IN_A_ROW).max(axis=-1)
    steps = difference.steps[: len(widths)]
    counts_alone = (steps <= 2) | ((steps <= CLOSE_STEPS) & (over > _VERY_FAR))
    return np.where(counts_alone, over, in_a_row)


def first_loss_differs(loss: Difference) -> bool:
    """Whether the loss at step 1 differs by more than rounding explains."""
    return bool(loss.steps[0] == 1 and abs(loss.relative[0]) > _ANOTHER_START + loss.rounding[0])


def differs_at_the_start(loss: Difference, over: Array) -> bool:
    """Whether the points that are outside are explained by a first loss that differs, as with another seed."""
    if not len(over):
        return False
    first = abs(loss.relative[0]) - loss.rounding[0]
    is_close_to_the_start = loss.steps[: len(over)] <= CLOSE_STEPS
    is_close_to_the_start[:_IN_A_ROW] = True
    if first > _ANOTHER_START:
        return bool((over > 1).any())
    return bool(first > _SAME_START and (over[is_close_to_the_start] > 1).any())
