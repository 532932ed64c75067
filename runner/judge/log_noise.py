"""Bands for a job that is known only by its log. Its repeats round alike, so they cannot show all healthy noise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from runner.formatting import count
from runner.judge import measures, noise
from runner.judge.deviation import compare
from runner.judge.noise import TINY, Band
from runner.store.attempt import SCALAR, Attempt, Trace

# The least relative bands: in fp32, and in any other precision or an unknown one.
_FLOORS = {"loss": (1e-3, 5e-3), "eval_loss": (1e-3, 5e-3), "grad_norm": (1e-2, 5e-2)}
_FLOORS["mean_rank_loss"] = _FLOORS["loss"]
# Healthy runs drift apart, by up to this share of how much the curve moves from one point to the next.
_PARTING = {"loss": 0.5, "mean_rank_loss": 0.5, "eval_loss": 0.5, "grad_norm": 3.0}
_CLOSE_STEPS = 10  # until then they do not part at all
_PARTED_STEPS = 100  # after as many more, they part by the whole share


def bands(reference: Attempt, repeats: Sequence[Attempt]) -> dict[str, Band]:
    """By name, a band for each curve: a fixed least width, and more wherever a repeat shows more noise."""
    by_name = {}
    for name, trace in reference.traces.items():
        band = _least_band(reference, name)
        for repeat in repeats:
            if name in repeat.traces:
                band = replace(band, size=np.maximum(band.size, _width_from_a_repeat(name, trace, repeat.traces[name])))
        by_name[name] = band
    return by_name


def differs_from_the_start(reference: Attempt, repeat: Attempt) -> bool:
    """Whether the first losses of two runs are further apart than rounding takes those of a seeded job."""
    apart = compare(repeat.traces["loss"], reference.traces["loss"], _least_band(reference, "loss"))
    early = [row for row, step in enumerate(apart.observed.steps) if step <= _CLOSE_STEPS or row == 0]
    return bool((apart.excess[early] > 1).any())


def assumed(reference: Attempt, repeats: int) -> str:
    """The note that tells the reader what these bands rest on."""
    source = "Noise was not measured"
    if repeats:
        source = f"Noise was measured on {count(repeats, 'repeat')} of the baseline"
    return (
        f"{source}. The same seed and order of data are assumed, and bands of at least "
        f"{_floor(reference, 'loss'):.1%} on the loss and {_floor(reference, 'grad_norm'):.0%} on the gradient norm, "
        f"which widen after step {_CLOSE_STEPS}."
    )


def _least_band(reference: Attempt, name: str) -> Band:
    """The floor, plus the rounding of the log, plus the drift that grows with the steps."""
    trace = reference.traces[name]
    sizes = np.abs(trace.sizes).clip(min=TINY)
    steps = np.array(trace.steps)[:, np.newaxis]
    typical_move = pd.Series(sizes[:, 0]).diff().abs().rolling(21, center=True, min_periods=1).median().fillna(0)
    drift = ((steps - _CLOSE_STEPS) / _PARTED_STEPS).clip(0, 1) * typical_move.to_numpy()[:, np.newaxis]
    rounding = reference.facts.get("resolution", {}).get(name, 0.0)
    width = _floor(reference, name) + (rounding + _PARTING[name] * drift) / sizes
    spiky_after = _CLOSE_STEPS if name == "grad_norm" else None
    return Band(trace.steps, SCALAR, width, width, measures.MEASURES[name], spiky_after)


def _floor(reference: Attempt, name: str) -> float:
    in_fp32, otherwise = _FLOORS[name]
    return in_fp32 if reference.facts.get("precision") == "fp32" else otherwise


def _width_from_a_repeat(name: str, trace: Trace, repeat: Trace) -> np.ndarray:
    steps, _ = trace.shared_with(repeat)
    if not steps:
        return np.zeros_like(trace.sizes)
    band = noise.from_repeats(
        name, measures.MEASURES[name], trace.select(steps, SCALAR), [repeat.select(steps, SCALAR)]
    )
    width, _ = band.at(trace.steps, SCALAR)
    return width
