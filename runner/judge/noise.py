"""Bands, from how far the reference's repeats lie from it. docs/method.md gives the reasons for the constants."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from runner.judge import measures
from runner.protocol.measures import SKETCH_ELEMENTS, SKETCH_ERROR, Measure
from runner.store.attempt import SCALAR, Array, Attempt, Trace, are_equal

ALARM = 5.0  # a band is this many times the noise
TINY = 1e-30

_FLOOR = 4 * float(np.finfo(np.float32).eps)
_UPDATE_FLOOR = 1e-4  # Adam magnifies the rounding of near-zero gradients, rarely enough for repeats to miss it
_FLIP = 3.0  # twice a full step, in units of a typical element's update, which is about two thirds of one
_REROUTED = 0.4
ALL_NOISE = 0.5  # a repeat lies this far from a gradient, relative to its size
_NEGLIGIBLE = 1e-3  # of the largest gradient
CANCELLED_BAND = 100.0
_ONE_EXPERT = re.compile(r"experts\.\d+\.")
_UNBOUNDED = 1e8 / TINY
_EXACT_BAND = 1e-6
_POOLED_STEPS = 12
_OF_A_LOSSY_BAND_IN_FP32 = 0.01


@dataclass(frozen=True)
class Band:
    """Widths relative to the reference's value or norm, by step and tensor."""

    steps: tuple[int, ...]
    tensors: tuple[str, ...]
    size: Array  # for a value or a norm
    direction: Array  # for the distance between two tensors
    measure: Measure

    def at(self, steps: Sequence[int], tensors: Sequence[str]) -> tuple[Array, Array]:
        """The widths on the size and on the direction, for those steps and tensors.

        A tensor that the repeats did not have, as when a release renames it, gets the typical width.
        """
        if are_equal(steps, self.steps) and are_equal(tensors, self.tensors):
            return self.size, self.direction
        rows = np.searchsorted(self.steps, steps).clip(max=len(self.steps) - 1).astype(int)
        position = {name: index for index, name in enumerate(self.tensors)}
        columns = [position.get(name, -1) for name in tensors]

        def pick(widths: Array) -> Array:
            typical = np.quantile(widths[rows][:, ~(widths == _UNBOUNDED).any(axis=0)], 0.9, axis=1, keepdims=True)
            return np.hstack([widths[rows], typical])[:, columns]

        return pick(self.size), pick(self.direction)

    def at_least(self, width: float) -> Band:
        """Widened to that relative width wherever it is narrower."""
        return replace(self, size=self.size.clip(min=width), direction=self.direction.clip(min=width))

    def only_finite(self, tensors: Collection[str]) -> Band:
        """With no limit on those tensors, so that they need only be finite."""
        least = np.array([_UNBOUNDED if name in tensors else 0.0 for name in self.tensors])
        return replace(self, size=self.size.clip(min=least), direction=self.direction.clip(min=least))

    def mostly_noise(self) -> list[str]:
        """Tensors that could be anything of their size and stay inside the band."""
        return [name for name, widths in zip(self.tensors, self.direction.T, strict=True) if widths.min() >= 1]


def distances(first: Trace, second: Trace) -> tuple[Array, Array]:
    """How far apart two aligned traces are in size, and as vectors."""
    with np.errstate(invalid="ignore", over="ignore"):
        apart = first.values - second.values
        size = np.abs(apart[:, :, 0])
        return size, np.sqrt(np.mean(apart[:, :, 1:] ** 2, axis=2)) if first.tensors != SCALAR else np.zeros_like(size)


def measure_bands(reference: Attempt, repeats: Sequence[Attempt]) -> dict[str, Band]:
    """By name, a band for each of the reference's traces that is judged."""
    bands = {}
    for name, trace in reference.traces.items():
        measure = measures.find(name, reference)
        if measure is None:
            continue
        comparable = _comparable(name, trace, repeats)
        if measure.exact:
            bands[name] = _uniform(trace, measure, _EXACT_BAND)
        elif name == "weights":  # loading rounds in one way only, whatever precision a repeat then computes in
            bands[name] = _uniform(trace, measure, ALARM * _FLOOR)
        elif comparable:
            bands[name] = from_repeats(name, measure, trace, comparable)
    for name, band in bands.items():
        if band.measure.pooled_with in bands:
            pooled, _ = bands[band.measure.pooled_with].at(band.steps, SCALAR)
            bands[name] = replace(band, size=np.maximum(band.size, pooled))
    return bands


def allow_flips(bands: Mapping[str, Band], elements: Mapping[str, int]) -> dict[str, Band]:
    """Widens the bands for half precision, where rounding can tip a choice that a few repeats are likely to miss."""
    allowed = dict(bands)
    if update := bands.get("update"):
        # A near-zero gradient changes sign, and Adam moves that element a whole step the other way.
        flipped = np.array([_FLIP / np.sqrt(elements.get(name, np.inf)) for name in update.tensors])
        allowed["update"] = replace(update, direction=np.maximum(update.direction, flipped))
    if (gradients := bands.get("gradients")) and any("expert" in name for name in gradients.tensors):
        # A token goes to another expert. At the first step only one repeat rounds its forward pass differently.
        allowed["gradients"] = gradients.at_least(_REROUTED)
    for name in set(allowed) & {"gradients", "update", "second_moment"}:
        # An expert that has tensors of its own may get a handful of tokens or none, so one more can be all there is.
        band = allowed[name]
        allowed[name] = band.only_finite({tensor for tensor in band.tensors if _ONE_EXPERT.search(tensor)})
    return allowed


def allow_cancelled_gradients(
    bands: Mapping[str, Band], reference: Attempt, repeats: Sequence[Attempt]
) -> dict[str, Band]:
    """Widens the bands of tensors whose gradient is all rounding error, as that of the keys' bias in attention is.

    Its size then varies severalfold between kernels, and Adam scales it up to a whole step.
    """
    allowed = dict(bands)
    expected = reference.traces.get("gradients")
    if expected is None or "gradients" not in bands:
        return allowed
    others = _comparable("gradients", expected, repeats)
    furthest = np.max([np.maximum(*distances(other, expected))[0] for other in others], axis=0)
    sizes = expected.sizes[0]
    is_cancelled = (sizes > 0) & (furthest > ALL_NOISE * sizes) & (sizes < _NEGLIGIBLE * sizes.max())
    least = CANCELLED_BAND * is_cancelled
    band = bands["gradients"]
    allowed["gradients"] = replace(band, size=band.size.clip(min=least), direction=band.direction.clip(min=least))
    cancelled = set(itertools.compress(expected.tensors, is_cancelled))
    for name in bands.keys() & {"update", "second_moment"}:
        allowed[name] = bands[name].only_finite(cancelled)
    return allowed


def allow_for_sketches(band: Band, elements: Mapping[str, int]) -> Band:
    """Widens the band on the size of updates, for where one run measured them and the other estimated them."""
    least = np.array([SKETCH_ERROR * (elements.get(name, 0) > SKETCH_ELEMENTS) for name in band.tensors])
    return replace(band, size=band.size.clip(min=least))


def beyond_rounding(bands: Mapping[str, Band], precision: str) -> dict[str, Band]:
    """Widens the bands to what no healthy cell comes near, for where the repeats could not measure all of the noise."""
    share = _OF_A_LOSSY_BAND_IN_FP32 if precision == "fp32" else 1.0
    widened = dict(bands)
    for name, band in bands.items():
        if band.measure.lossy_band:
            widened[name] = band.at_least(share * band.measure.lossy_band)
    return widened


def starts_far_outside(bands: Mapping[str, Band], repeat: Attempt, reference: Attempt) -> bool:
    """Whether a repeat's first loss or gradient norm is `ALARM` times further from the reference than `bands` allow."""
    for name in bands.keys() & {"loss", "measured_grad_norm"}:
        observed, expected = (attempt.series(name).get(1) for attempt in (repeat, reference))
        if observed and expected and abs(observed / expected - 1) > ALARM * bands[name].size[0, 0]:
            return True
    return False


def adjust(bands: Mapping[str, Band], by_user: Mapping[str, float], lossy: bool) -> dict[str, Band]:
    """Applies the user's own bands, by signal, and the wide ones of a cell that quantises."""
    adjusted = dict(bands)
    for name, band in bands.items():
        measure = band.measure
        if measure.signal in by_user:
            width = np.full_like(band.size, by_user[measure.signal])
            adjusted[name] = replace(band, size=width, direction=width)
        elif lossy and measure.lossy_band:
            adjusted[name] = band.at_least(measure.lossy_band)
    return adjusted


def _comparable(name: str, trace: Trace, repeats: Sequence[Attempt]) -> list[Trace]:
    """The repeats' traces of that name that have as many steps and tensors as the reference's."""
    recorded = [repeat.traces[name] for repeat in repeats if name in repeat.traces]
    return [other for other in recorded if other.values.shape == trace.values.shape]


def _uniform(trace: Trace, measure: Measure, width: float) -> Band:
    widths = np.full(trace.sizes.shape, width)
    return Band(trace.steps, trace.tensors, widths, widths, measure)


def from_repeats(name: str, measure: Measure, reference: Trace, repeats: list[Trace]) -> Band:
    """The band of one trace: `ALARM` times the furthest that a repeat lies from it."""
    scale = np.maximum(np.abs(reference.sizes), TINY)
    size, direction = np.max([distances(repeat, reference) for repeat in repeats], axis=0) / scale
    size = _pool(size, reference.steps)
    direction = _pool(direction, reference.steps)
    moving = (reference.sizes != 0).any(axis=0)  # frozen tensors have no noise, and say nothing of the others'
    if reference.tensors != SCALAR and moving.any():
        # A few repeats can land close together by chance, so no tensor is held tighter than is typical.
        size = np.maximum(size, np.quantile(size[:, moving], 0.9, axis=1, keepdims=True))
        direction = np.maximum(direction, np.median(direction[:, moving], axis=1, keepdims=True))
    floor = _UPDATE_FLOOR if name in ("update", "second_moment") else _FLOOR
    widths = ALARM * size.clip(min=floor), ALARM * direction.clip(min=floor)
    return Band(reference.steps, reference.tensors, *widths, measure).at_least(measure.least_band)


def _pool(noise: Array, steps: Sequence[int]) -> Array:
    """The most seen up to twice each step, since honest curves part sooner in one run than in another."""
    horizons = np.maximum(2 * np.asarray(steps), _POOLED_STEPS)
    pooled: Array = np.maximum.accumulate(noise, axis=0)[np.searchsorted(steps, horizons, side="right") - 1]
    return pooled
