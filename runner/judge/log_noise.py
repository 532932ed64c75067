"""Bands for a job that is known only by its log. Its repeats round alike, so they cannot show all honest noise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from runner.formatting import count
from runner.judge import noise
from runner.judge.deviation import compare
from runner.judge.noise import TINY, Band
from runner.store.attempt import SCALAR, Attempt, Trace

# The least relative bands: in fp32, and in any other precision or an unknown one.
_FLOORS = {"loss": (1e-3, 5e-3), "eval_loss": (1e-3, 5e-3), "grad_norm": (1e-2, 5e-2)}
_FLOORS["mean_rank_loss"] = _FLOORS["loss"]
# Honest runs part in time, by up to this share of how much the curve moves from one point to the next.
_PARTING = {"loss": 0.5, "mean_rank_loss": 0.5, "eval_loss": 0.5, "grad_norm": 3.0}
_CLOSE_STEPS, _PARTED_STEPS = 10, 100


def bands(reference: Attempt, repeats: Sequence[Attempt]) -> dict[str, Band]:
    found = {}
    for name, trace in reference.traces.items():
        sizes, steps = np.abs(trace.sizes).clip(min=TINY), np.array(trace.steps)[:, np.newaxis]
        moves = pd.Series(sizes[:, 0]).diff().abs().rolling(21, center=True, min_periods=1).median().fillna(0)
        parted = ((steps - _CLOSE_STEPS) / _PARTED_STEPS).clip(0, 1) * moves.to_numpy()[:, np.newaxis]
        rounding = reference.facts.get("resolution", {}).get(name, 0.0)
        width = _floor(reference, name) + (rounding + _PARTING[name] * parted) / sizes
        band = Band(trace.steps, SCALAR, width, width, _CLOSE_STEPS if name == "grad_norm" else None)
        for repeat in (one.traces[name] for one in repeats if name in one.traces):
            band = replace(band, size=np.maximum(band.size, _measured(name, trace, repeat)))
        found[name] = band
    return found


def parts_at_once(reference: Attempt, repeat: Attempt) -> bool:
    """Whether the first losses of two runs are further apart than rounding takes those of a seeded job."""
    apart = compare(repeat.traces["loss"], reference.traces["loss"], bands(reference, [])["loss"])
    early = [row for row, step in enumerate(apart.observed.steps) if step <= _CLOSE_STEPS or row == 0]
    return bool((apart.excess[early] > 1).any())


def assumed(reference: Attempt, repeats: int) -> str:
    source = (
        f"Noise was measured on {count(repeats, 'repeat')} of the baseline" if repeats else "Noise was not measured"
    )
    floors = (
        f"{_floor(reference, 'loss'):.1%} on the loss and {_floor(reference, 'grad_norm'):.0%} on the gradient norm"
    )
    return (
        f"{source}. The same seed and order of data are assumed, and bands of at least {floors}, which widen after "
        f"step {_CLOSE_STEPS}."
    )


def _floor(reference: Attempt, name: str) -> float:
    return _FLOORS[name][reference.facts.get("precision") != "fp32"]


def _measured(name: str, trace: Trace, repeat: Trace) -> np.ndarray:
    if not (steps := trace.shared_with(repeat)[0]):
        return np.zeros_like(trace.sizes)
    band = noise.measure_bands({name: trace.select(steps, SCALAR)}, [{name: repeat.select(steps, SCALAR)}])[name]
    return band.at(trace.steps, SCALAR)[0]
