"""The relative difference between two curves, and how much it scatters."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from runner.judge.noise import TINY
from runner.store.attempt import Array, Attempt, Trace

Steps = NDArray[np.int64]

_NEAR_ZERO = 0.05  # of the first losses. A loss below that is compared in absolute terms
_SAMPLE = 2000
_LARGEST = 100.0  # as a logarithm. A larger one would overflow
_STRETCHES = 20
_FEWEST_IN_A_STRETCH = 10
_FEWEST_FOR_BF16 = 8
# Of independent normal noise: the 75th percentile of the size of its second differences, in standard deviations.
_SECOND_DIFFERENCES = 1.15 * math.sqrt(6)


@dataclass(frozen=True)
class Difference:
    """One curve against another, at the steps where both are finite."""

    steps: Steps
    observed: Array
    expected: Array
    relative: Array  # the logarithm of their ratio, so 0.01 is about 1% higher, and twice is as far as half
    rounding: Array  # how much of that the logs' own rounding can explain
    least_scale: float  # values below this are compared as if they were this large
    _levels: dict[tuple[int, int], float] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.steps)

    def level(self, start: int, stop: int) -> float:
        """The typical difference over those points."""
        if (start, stop) not in self._levels:
            self._levels[start, stop] = _median(self.relative[start:stop])
        return self._levels[start, stop]

    def level_between(self, first_step: int, last_step: int) -> float | None:
        """The typical difference over those steps. None if it has none of them."""
        start = int(np.searchsorted(self.steps, first_step))
        stop = int(np.searchsorted(self.steps, last_step, side="right"))
        return self.level(start, stop) if stop > start else None

    def as_a_share(self, relative: float, start: int) -> float:
        """A difference or a band as a share of the expected values from that point on, even if those are near zero."""
        expected = sample(self.expected[start:])
        understated_by = max(1.0, self.least_scale / _median(expected)) if expected.min() > 0 else 1.0
        share = math.expm1(min(abs(relative), _LARGEST)) * understated_by
        return share if relative >= 0 else -share / (1 + share)

    @functools.cached_property
    def parting(self) -> float:
        """The most that it scatters in any stretch of the run, which shows how far the two runs have parted."""
        return max(scatter(self.relative[start:stop]) for start, stop in stretches(len(self), _FEWEST_IN_A_STRETCH))


def between(name: str, attempt: Attempt, reference: Attempt) -> Difference:
    """The difference on a measure that both have logged."""
    place = max(run.facts.get("resolution", {}).get(name, 0.0) for run in (attempt, reference))
    return _between(name, attempt.traces[name], reference.traces[name], place)


@functools.lru_cache(maxsize=8)  # the report's charts ask again for what the verdict has measured
def _between(name: str, trace: Trace, reference: Trace, place: float) -> Difference:
    steps, observed, expected = shared_points(trace, reference)
    finite = np.isfinite(observed) & np.isfinite(expected)
    if not finite.all():
        steps, observed, expected = steps[finite], observed[finite], expected[finite]
    least_scale = max(place, TINY) if name == "grad_norm" else _least_scale_of_a_loss(expected, place)
    scale = np.minimum(np.abs(observed), np.abs(expected)).clip(min=least_scale)
    with np.errstate(over="ignore"):
        apart = observed - expected
        relative = np.sign(apart) * np.log1p((np.abs(apart) / scale).clip(max=1 / TINY))
    rounding = place / np.abs(expected).clip(min=least_scale)
    if _is_bf16(observed, place) or _is_bf16(expected, place):
        rounding = rounding + _bf16_spacing(expected) / np.abs(expected).clip(min=least_scale)
    return Difference(steps, observed, expected, relative, rounding, least_scale)


def shared_points(first: Trace, second: Trace) -> tuple[Steps, Array, Array]:
    """The steps that two curves share, and the values of each there."""
    if np.array_equal(first.step_array, second.step_array):
        return first.step_array, first.sizes[:, 0], second.sizes[:, 0]
    steps, in_first, in_second = np.intersect1d(first.step_array, second.step_array, True, return_indices=True)
    return steps, first.sizes[in_first, 0], second.sizes[in_second, 0]


def scatter(values: Array) -> float:
    """The standard deviation from point to point. An offset, a drift, one jump and a few spikes do not add to it."""
    if len(values) < 3:
        return 0.0
    second_differences = np.sort(np.abs(sample(values[2:]) - 2 * sample(values[1:-1]) + sample(values[:-2])))
    position = 0.75 * (len(second_differences) - 1)
    return float(second_differences[[math.floor(position), math.ceil(position)]].mean()) / _SECOND_DIFFERENCES


def stretches(points: int, fewest: int, most: int = _STRETCHES) -> list[tuple[int, int]]:
    """The start and stop of up to `most` equal stretches, each of at least `fewest` points where there are as many."""
    count = max(1, min(most, points // fewest))
    return [(index * points // count, (index + 1) * points // count) for index in range(count)]


def sample(values: Array) -> Array:
    """A few thousand of them. The stride does not keep to one phase of what happens every 2, 10 or 100 steps."""
    stride = max(1, len(values) // _SAMPLE)
    while math.gcd(stride, 10) > 1:
        stride += 1
    return values[::stride]


def _median(values: Array) -> float:
    """As numpy's, which takes three times as long."""
    middle = len(values) // 2
    parted = np.partition(values, middle)
    return float(parted[middle] if len(values) % 2 else (parted[:middle].max() + parted[middle]) / 2)


def _least_scale_of_a_loss(losses: Array, place: float) -> float:
    if not len(losses):
        return TINY
    if losses.min() <= 0:  # as in reinforcement learning, where it passes through zero
        return max(float(np.median(np.abs(losses))), place, TINY)
    return max(_NEAR_ZERO * float(np.median(losses[: max(5, len(losses) // 20)])), place, TINY)


def _bf16_spacing(values: Array) -> Array:
    _, exponents = np.frexp(values)
    spacing: Array = np.ldexp(1.0, exponents - 8)
    return spacing


def _is_bf16(values: Array, place: float) -> bool:
    """Whether the job computed this figure in bf16, which has under three digits."""
    distinct = np.unique(values[:_SAMPLE])
    spacing = _bf16_spacing(distinct)
    off_the_grid = np.abs(distinct - np.round(distinct / spacing) * spacing)
    could_show_more = spacing > 4 * place
    return bool(could_show_more.sum() >= _FEWEST_FOR_BF16 and (off_the_grid <= 0.51 * place).all())
