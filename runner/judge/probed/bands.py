"""The bands of a command's probes, from repeats of the baseline whose layers were made to round differently."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from runner.judge import deviation, noise
from runner.judge.noise import Band
from runner.judge.probed import records
from runner.store.attempt import Attempt

_SEED_IT = "fix the job's seed, also that of any generator of its own, and let each run start in an empty folder"
# A first loss that the repeats move by more than this has not just been rounded differently.
_MOST_ROUNDING = {"fp32": 1e-3, "fp64": 1e-3}
_MOST_ROUNDING_IN_HALF = 0.05
_LEAST_BAND = 2e-5  # the repeats do not reach the rounding within attention, the loss or an initialiser
_SPACING = {"bf16": 2.0**-7, "fp16": 2.0**-10}  # the widest relative gap between two neighbouring values
_DRAWING_ERROR = 2.0**-21  # relative, between two kernels that draw the same random number in fp32
_LARGE_ELEMENT = 8.0  # twice the largest of a random tensor, in units of its typical one
_NEAR_ZERO = 1e-3
_LEAST_LOSS_NOISE = 1e-6  # absolute, for a loss that is near zero because its terms cancel


@dataclass(frozen=True)
class ProbeBands:
    """The bands of one control, or why it has none."""

    by_measure: dict[str, Band] = field(default_factory=dict)
    unseeded: str | None = None  # how its repeats start differently, and the cure
    last_step: int = 0  # up to which its repeats can be compared with it
    samples_its_data: bool = False  # rounding changes its later batches, as in GRPO
    is_measured: bool = True  # if false, the repeats showed no noise, and these are fixed bands


def measure(reference: Attempt, repeats: Sequence[Attempt]) -> ProbeBands:
    """Takes what the probes recorded in the control, and in its repeats."""
    for repeat in repeats:
        if how := _how_it_starts_differently(repeat, reference):
            return ProbeBands(unseeded=f"the baseline's own runs {how}; {_SEED_IT}")

    other_data = [step for repeat in repeats for step in records.other_batches(repeat, reference).values()]
    other_skips = [step for repeat in repeats if (step := records.first_other_skip(repeat, reference))]
    last_step = min(
        *(records.last_step(run) for run in (reference, *repeats)),
        *(step - 1 for step in (*other_data, *other_skips)),
        records.last_step(reference),
    )
    precision = reference.facts["precision"]
    is_measured = any(_has_other_gradients(repeat, reference) for repeat in repeats)
    reference = records.up_to(reference, last_step)
    samples = [records.up_to(repeat, last_step) for repeat in repeats] or [reference]

    bands = noise.measure_bands(reference, samples)
    if "loss" in bands:
        bands["loss"] = _allowing_for_cancellation(bands["loss"], reference, samples)
    if not is_measured:
        bands = noise.beyond_rounding(bands, precision)
    if precision not in _MOST_ROUNDING:
        bands = noise.allow_flips(bands, reference.facts["elements"])
    if precision in _SPACING:
        bands["weights"] = _allowing_for_random_initialisation(bands["weights"], reference, _SPACING[precision])
    bands = {name: _without_pure_noise(_with_a_floor(band)) for name, band in bands.items()}
    return ProbeBands(bands, None, last_step, bool(other_data), is_measured)


def _how_it_starts_differently(repeat: Attempt, reference: Attempt) -> str | None:
    weights = repeat.traces["weights"], reference.traces["weights"]
    if deviation.compare(*weights, noise.measure_bands(reference, [])["weights"]).outside:
        return "start from different weights"
    if 1 in records.other_batches(repeat, reference).values():
        return "get different first batches"
    loss = repeat.series("loss")[1]
    expected = reference.series("loss")[1]
    limit = _MOST_ROUNDING.get(reference.facts["precision"], _MOST_ROUNDING_IN_HALF)
    return "have different first losses" if abs(loss - expected) > limit * max(abs(expected), 0.1) else None


def _has_other_gradients(repeat: Attempt, reference: Attempt) -> bool:
    return not np.array_equal(repeat.traces["gradients"].values, reference.traces["gradients"].values)


def _allowing_for_cancellation(band: Band, reference: Attempt, repeats: Sequence[Attempt]) -> Band:
    """A loss such as GRPO's is a sum that is zero by design. Its noise is no share of its value."""
    losses = reference.traces["loss"].sizes
    if np.abs(losses).min() > _NEAR_ZERO and (np.sign(losses) == np.sign(losses[0])).all():
        return band
    furthest = max(np.abs(repeat.traces["loss"].sizes - losses).max() for repeat in repeats)
    width = noise.ALARM * max(furthest, _LEAST_LOSS_NOISE)
    return replace(band, size=width / np.abs(losses).clip(min=noise.TINY))


def _allowing_for_random_initialisation(band: Band, reference: Attempt, spacing: float) -> Band:
    """Kernels draw slightly different random weights in fp32, so a few round the other way to half precision.

    An element does so with a chance of `_DRAWING_ERROR / spacing`, and is then off by `spacing`. In a small tensor, a
    single large element that does so moves it by more than that average.
    """
    elements = np.array([reference.facts["elements"][name] for name in band.tensors]).clip(min=1)
    on_average = noise.ALARM * np.sqrt(_DRAWING_ERROR * spacing)
    by_one_element = spacing * np.minimum(_LARGE_ELEMENT / np.sqrt(elements), 1.0)
    widths = np.maximum(on_average, by_one_element)[np.newaxis]
    return replace(band, size=widths, direction=widths)


def _with_a_floor(band: Band) -> Band:
    return band if band.measure.exact else band.at_least(_LEAST_BAND)


def _without_pure_noise(band: Band) -> Band:
    """A gradient that is zero but for rounding, as that of a key's bias, can have any size on another kernel."""
    noisy = band.mostly_noise()
    return band.only_finite(noisy) if 0 < 2 * len(noisy) < len(band.tensors) else band
