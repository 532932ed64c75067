"""Holds the typical difference over a window of steps to a band, which comes from the noise in that window."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from runner.judge.logs.difference import Difference, sample, scatter, stretches
from runner.judge.logs.tolerances import Tolerance
from runner.store.attempt import Array

STANDARD_ERRORS = 4.0
REPEAT_FACTOR = 3.0  # a band is at least this many times what the baseline's repeats differ from it by

_ENDINGS = (1, 2, 4, 10)  # the whole run, its last half, and so on
_FEWEST_POINTS = 5
_FEWEST_FOR_PARTING = 10
_BLOCKS = 8
_POINTS_FOR_SCATTER = 50
_SCATTERS_FOR_AN_EVALUATION = 5.0
_WANDER_PER_SCATTER = 30.0
_NOISE_PER_NOISE_OF_THE_LOSS = 300.0
_WANDERED_BY_STEP = 1000
_START_POINTS = 10
_START_STEPS = 100
_STEADY = 4.0  # an offset from the start is at least this many times its own scatter
_ONE_WAY = 2.0  # or this many, if the first loss is off too and all are off in one direction
_BLOW_UP_POINTS = 10
_BLOW_UP_WITHIN = 30  # points
_ALONE = math.log(5)  # one point must be this much further off, and upwards
_LEAD = 1.5  # a healthy run may reach a level of the loss this many times earlier or later than another
_FULLY_PARTED = 3e-4  # the scatter of the loss at which it may


@dataclass(frozen=True)
class Window:
    """The points from `start` up to `stop`."""

    start: int
    stop: int
    level: float  # their median difference
    band: float

    @property
    def excess(self) -> float:
        """Above 1 is outside the band."""
        return abs(self.level) / self.band


@dataclass(frozen=True)
class Windows:
    """Measures the windows of one curve."""

    difference: Difference
    tolerance: Tolerance
    loss: Difference  # of the same two runs, which shows how far they have parted
    repeats: Sequence[Difference]  # the baseline's repeats against the baseline, on this curve

    def steady_start(self) -> Window | None:
        """The first points, if they are early in the run and all differ by nearly the same."""
        stop = min(_START_POINTS, int(np.searchsorted(self.difference.steps, _START_STEPS, side="right")))
        if stop < 3:
            return None
        first = self.difference.relative[:stop]
        level = float(np.median(first))
        spread = float(np.sqrt(np.mean((first - level) ** 2)))
        is_steady = abs(level) > _STEADY * spread
        if self.loss is self.difference and stop == _START_POINTS:
            # A wrong count of tokens, for one, moves each batch's loss the same way, but not by the same amount.
            all_one_way = bool((np.sign(level) * first > 0).all()) and abs(first[0]) > self.tolerance.least
            is_steady = is_steady or (all_one_way and abs(level) > _ONE_WAY * spread)
        return self._window(0, stop, self.tolerance.least) if is_steady else None

    def endings(self) -> list[Window]:
        """The whole run and ever shorter ends of it. A change is lasting if it holds over one of them."""
        points = len(self.difference)
        fewest = 1 if self.tolerance.is_evaluation else _FEWEST_POINTS
        starts = sorted({max(0, points - max(fewest, points // share)) for share in _ENDINGS})
        wander = self._wander()
        bands = [self.tolerance.least + math.hypot(wander, self._noise(start, points)) for start in starts]
        return [self._window(start, points, band) for start, band in zip(starts, bands, strict=True)]

    def middle(self) -> list[Window]:
        """Stretches of the run, and its very last points, each with the wide band of a difference that may pass."""
        points = len(self.difference)
        if self.tolerance.is_evaluation:
            bounds = stretches(points, 1, most=100)
        else:
            bounds = [*stretches(points, _FEWEST_POINTS), (max(0, points - 3), points)]
        steps = self.difference.steps
        middles = np.array([steps[(start + stop) // 2] for start, stop in bounds])
        levels = np.log(
            [max(abs(np.median(sample(self.difference.expected[start:stop]))), 1e-9) for start, stop in bounds]
        )
        parted = min(1.0, self._parting(self.loss) / _FULLY_PARTED)
        windows = []
        for index, (start, stop) in enumerate(bounds):
            near = (middles <= middles[index] * _LEAD) & (middles * _LEAD >= middles[index])
            near[max(0, index - 1) : index + 2] = True
            lead_or_lag = parted * float(np.abs(levels[near] - levels[index]).max())
            band = self.tolerance.passing + lead_or_lag + self._noise_of_a_stretch(start, stop)
            windows.append(self._window(start, stop, band, may_be_set_by_hand=False))
        return windows

    def blow_ups(self) -> list[Window]:
        """Windows too short for `middle`, in which the runs are very far apart: ten points close together, or one."""
        if self.tolerance.blow_up is None:
            return []
        relative = self.difference.relative
        band = max(self.tolerance.blow_up, self.tolerance.by_hand or 0.0) + STANDARD_ERRORS * self.difference.parting
        far = np.flatnonzero(np.abs(relative) > band)
        spans = far[_BLOW_UP_POINTS - 1 :] - far[: max(0, len(far) - _BLOW_UP_POINTS + 1)]
        windows = []
        for first in np.flatnonzero(spans < _BLOW_UP_WITHIN)[:1]:
            points = far[first : first + _BLOW_UP_POINTS]
            level = float(np.sort(relative[points])[_BLOW_UP_POINTS // 2])
            windows.append(Window(int(points[0]), int(points[-1]) + 1, level, band))
        for point in far[relative[far] > band + _ALONE][:1]:
            windows.append(Window(int(point), int(point) + 1, float(relative[point]), band + _ALONE))
        return windows

    def _window(self, start: int, stop: int, band: float, may_be_set_by_hand: bool = True) -> Window:
        level = self.difference.level(start, stop)
        by_hand = self.tolerance.by_hand
        if by_hand is not None and may_be_set_by_hand:
            return Window(start, stop, level, math.log1p(by_hand))
        band += float(self.difference.rounding[start:stop].mean())
        return Window(start, stop, level, max(band, self._of_the_repeats(start, stop), by_hand or 0.0))

    def _of_the_repeats(self, start: int, stop: int) -> float:
        first_step, last_step = self.difference.steps[[start, stop - 1]]
        levels = [repeat.level_between(first_step, last_step) for repeat in self.repeats]
        squares = [level**2 for level in levels if level is not None]
        return REPEAT_FACTOR * math.sqrt(sum(squares) / len(squares)) if squares else 0.0

    def _wander(self) -> float:
        """Runs that have parted wander slowly from each other, by much more than they scatter."""
        parting = self._parting(self.loss if self.tolerance.is_evaluation else self.difference)
        by_now = self.tolerance.wander * math.sqrt(self.difference.steps[-1] / _WANDERED_BY_STEP)
        if math.isfinite(parting):  # those that part quickly get there sooner
            by_now = max(by_now, parting)
        return min(_WANDER_PER_SCATTER * parting, by_now, self.tolerance.wander, self._most_noise())

    @staticmethod
    def _parting(difference: Difference) -> float:
        """Too few points cannot show that two runs have stayed together."""
        return difference.parting if len(difference) >= _FEWEST_FOR_PARTING else math.inf

    def _noise(self, start: int, stop: int) -> float:
        """Some standard errors of a window's level. Neighbouring points err alike, so blocks of them are tried too."""
        relative = self.difference.relative
        points = stop - start
        if self.tolerance.is_evaluation and len(relative) < _FEWEST_FOR_PARTING:
            return _SCATTERS_FOR_AN_EVALUATION * scatter(self._loss_before(stop - 1, _POINTS_FOR_SCATTER))
        recent = relative[min(start, max(0, stop - 4 * _FEWEST_POINTS)) : stop]
        error = 1.25 * scatter(recent) / math.sqrt(points)  # a median's error is that many times a mean's
        if points >= 2 * _BLOCKS:
            levels = [self.difference.level(start + low, start + high) for low, high in stretches(points, 2, _BLOCKS)]
            error = max(error, scatter(np.array(levels)) / math.sqrt(_BLOCKS))
        few_points = 1 + _FEWEST_FOR_PARTING / len(recent)  # the scatter of a few is itself uncertain
        return STANDARD_ERRORS * few_points * min(error, self._most_noise())

    def _noise_of_a_stretch(self, start: int, stop: int) -> float:
        if self.tolerance.is_evaluation:  # one may fall into a spike of the training loss
            return REPEAT_FACTOR * float(np.abs(self._loss_before(start, 2 * _FEWEST_POINTS)).max(initial=0))
        around = self.difference.relative[max(0, start - 2 * _FEWEST_POINTS) : stop + 2 * _FEWEST_POINTS]
        return STANDARD_ERRORS * min(scatter(around), self._most_noise())

    def _most_noise(self) -> float:
        """While the losses stay together, so do the weights. Scatter in another curve is then a fault, and no noise."""
        if self.loss is self.difference or not self.loss.expected.any():
            return math.inf
        return _NOISE_PER_NOISE_OF_THE_LOSS * (self._parting(self.loss) + float(self.loss.rounding[-1]))

    def _loss_before(self, point: int, count: int) -> Array:
        """The training loss's differences up to that point's step, and one more."""
        nearest = int(np.searchsorted(self.loss.steps, self.difference.steps[point]))
        return self.loss.relative[max(0, nearest - count) : nearest + 2]


def lasting(endings: list[Window]) -> Window | None:
    """The ending that is furthest outside its band, if the difference is still there in the shortest."""
    last = endings[-1]
    still_there = [window for window in endings if last.level * np.sign(window.level) > window.band / 2]
    worst = max(still_there, key=lambda window: window.excess, default=None)
    return worst if worst and worst.excess > 1 else None


def smallest_visible(endings: list[Window]) -> float:
    """The smallest change, up or down, that would have been a finding had it lasted through the run's second half."""
    last = endings[-1]
    in_the_second_half = [window for window in endings if 2 * window.start >= window.stop - 1] or [last]
    return min(max(window.band + abs(window.level), window.band / 2 + abs(last.level)) for window in in_the_second_half)
