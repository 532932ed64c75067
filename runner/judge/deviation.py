"""One trace against another, in units of the band."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from runner.judge.noise import TINY, Band, distances
from runner.store.attempt import Array, Trace

_CLEARLY_NEARER = 0.5
_IN_A_ROW = 3


@dataclass(frozen=True)
class Deviation:
    """Both traces are cut to the steps and tensors that they share."""

    observed: Trace
    expected: Trace
    width: Array  # of the band on the value or norm, in its own units
    excess: Array  # above 1 is outside the band; infinite where the observed value is not finite

    @property
    def outside(self) -> bool:
        return bool((self.excess > 1).any())

    @property
    def first_row(self) -> int:
        return int((self.excess > 1).any(axis=1).argmax())

    def excess_at(self, steps: list[int], tensors: list[str]) -> Array:
        own = Trace(self.observed.steps, self.observed.tensors, self.excess[:, :, np.newaxis])
        return own.select(steps, tensors).sizes


def compare(observed: Trace, expected: Trace, band: Band, least_scale: Trace | None = None) -> Deviation:
    """`least_scale` is the reference, for two stacks that are both off it: rounding does not shrink with a fault."""
    steps, tensors = observed.shared_with(expected)
    observed, expected = observed.select(steps, tensors), expected.select(steps, tensors)
    scale = np.maximum(np.abs(expected.sizes), TINY)
    if least_scale is not None and least_scale.shared_with(expected) == (steps, tensors):
        scale = np.maximum(scale, np.abs(least_scale.select(steps, tensors).sizes))
    if not steps or not tensors:
        return Deviation(observed, expected, scale, np.zeros_like(scale))
    size, direction = distances(observed, expected)
    size_band, direction_band = band.at(steps, tensors)
    with np.errstate(invalid="ignore", over="ignore"):
        excess = np.maximum(size / (size_band * scale), direction / (direction_band * scale))
    excess = np.where(np.isnan(excess), np.inf, excess)
    if band.spiky_after is not None and len(steps) >= _IN_A_ROW:
        excusable = (np.array(steps) > band.spiky_after)[:, np.newaxis] & np.isfinite(excess)
        excess = np.where(excusable, _lasting(excess), excess)
    return Deviation(observed, expected, size_band * scale, excess)


def _lasting(excess: Array) -> Array:
    """For each point, the most that some run of points through it holds throughout."""
    held = sliding_window_view(excess, _IN_A_ROW, axis=0).min(axis=-1)
    padded = np.pad(held, ((_IN_A_ROW - 1, _IN_A_ROW - 1), (0, 0)))
    lasting: Array = sliding_window_view(padded, _IN_A_ROW, axis=0).max(axis=-1)
    return lasting


def is_no_worse(candidate: Deviation, baseline: Deviation, between: Deviation) -> bool:
    """Whether each value or tensor on which the candidate is wrong agrees with the baseline, or is clearly nearer
    the reference and goes wrong at no new time."""
    steps = list(candidate.observed.steps)
    tensors = [candidate.observed.tensors[at] for at in np.flatnonzero((candidate.excess > 1).any(axis=0))]
    for other in (baseline, between):
        if not (set(steps) <= set(other.observed.steps) and set(tensors) <= set(other.observed.tensors)):
            return False
    ours, theirs, apart = (one.excess_at(steps, tensors) for one in (candidate, baseline, between))
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return False

    # A fault that both share may reach the edge of the band on one stack and just cross it on the other.
    agrees = ((apart <= 1) | (ours <= 1)).all(axis=0) & (theirs > 0.5).any(axis=0)
    padded = np.pad(theirs, ((1, 1), (0, 0)))  # the baseline's error can pass through zero at one step
    nearby = np.maximum.reduce([padded[:-2], padded[1:-1], padded[2:]])
    smaller = np.linalg.norm(ours, axis=0) <= _CLEARLY_NEARER * np.linalg.norm(theirs, axis=0)
    nearer = smaller & ((ours <= nearby) | (ours <= 1)).all(axis=0)
    return bool((agrees | nearer).all())
