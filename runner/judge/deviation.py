"""One trace against another, in units of the band."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from runner.judge.noise import TINY, Band, distances
from runner.store.attempt import Array, Trace

CLEARLY_NEARER = 0.5


@dataclass(frozen=True)
class Deviation:
    """How far one trace is from another. Both are cut to the steps and tensors that they share.

    Each array has a row for each step and a column for each tensor.
    """

    observed: Trace
    expected: Trace
    width: Array  # of the band on the value or norm, in its own units
    excess: Array  # above 1 is outside the band; infinite where the observed value is not finite
    limit: Array  # the relative band that `excess` is a multiple of: that on the size, or that on the direction

    @property
    def outside(self) -> bool:
        """Whether any point is outside the band."""
        return bool((self.excess > 1).any())

    @property
    def first_row(self) -> int:
        """The first row that has a point outside the band."""
        return int((self.excess > 1).any(axis=1).argmax())

    def excess_at(self, steps: list[int], tensors: list[str]) -> Array:
        """The excess of just those steps and tensors."""
        as_a_trace = Trace(self.observed.steps, self.observed.tensors, self.excess[:, :, np.newaxis])
        return as_a_trace.select(steps, tensors).sizes


def compare(observed: Trace, expected: Trace, band: Band, least_scale: Trace | None = None) -> Deviation:
    """Measures `observed` against `expected`.

    The band is relative to `expected`, or to `least_scale` where that is larger. That is the reference, for two stacks
    that are both far from it: rounding does not shrink with a fault.
    """
    steps, tensors = observed.shared_with(expected)
    observed = observed.select(steps, tensors)
    expected = expected.select(steps, tensors)
    scale = np.maximum(np.abs(expected.sizes), TINY)
    if least_scale is not None and least_scale.shared_with(expected) == (steps, tensors):
        scale = np.maximum(scale, np.abs(least_scale.select(steps, tensors).sizes))
    if not steps or not tensors:
        return Deviation(observed, expected, scale, np.zeros_like(scale), np.zeros_like(scale))

    size, direction = distances(observed, expected)
    size_band, direction_band = band.at(steps, tensors)
    with np.errstate(invalid="ignore", over="ignore"):
        size_excess = size / (size_band * scale)
        direction_excess = direction / (direction_band * scale)
        excess = np.maximum(size_excess, direction_excess)
    excess = np.where(np.isnan(excess), np.inf, excess)
    limit = np.where(direction_excess > size_excess, direction_band, size_band)
    return Deviation(observed, expected, size_band * scale, excess, limit)


def is_no_worse(candidate: Deviation, baseline: Deviation, between: Deviation) -> bool:
    """Whether the candidate's fault is one that the baseline has too.

    `candidate` and `baseline` are each against its reference, and `between` is the one against the other. Each value or
    tensor on which the candidate is wrong must agree with the baseline's, or be clearly nearer the reference and go
    wrong at no new time.
    """
    steps = list(candidate.observed.steps)
    wrong_columns = np.flatnonzero((candidate.excess > 1).any(axis=0))
    tensors = [candidate.observed.tensors[column] for column in wrong_columns]
    for other in (baseline, between):
        if not (set(steps) <= set(other.observed.steps) and set(tensors) <= set(other.observed.tensors)):
            return False
    new = candidate.excess_at(steps, tensors)
    old = baseline.excess_at(steps, tensors)
    apart = between.excess_at(steps, tensors)
    if not (np.isfinite(new).all() and np.isfinite(old).all()):
        return False

    # A fault that both share may reach the edge of the band on one stack and just cross it on the other.
    agrees = ((apart <= 1) | (new <= 1)).all(axis=0) & (old > 0.5).any(axis=0)
    padded = np.pad(old, ((1, 1), (0, 0)))  # the baseline's error can pass through zero at one step
    old_nearby = np.maximum.reduce([padded[:-2], padded[1:-1], padded[2:]])
    smaller = np.linalg.norm(new, axis=0) <= CLEARLY_NEARER * np.linalg.norm(old, axis=0)
    nearer = smaller & ((new <= old_nearby) | (new <= 1)).all(axis=0)
    return bool((agrees | nearer).all())
