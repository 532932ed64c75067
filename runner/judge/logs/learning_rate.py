"""The learning rate is a setting, so two runs must log the same one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from runner.judge.logs.difference import Steps, sample, shared_points
from runner.judge.noise import TINY
from runner.store.attempt import Array, Attempt

_PRINTED = 0.005  # relative: what printing three digits can lose
_FEWEST_OF_A_SCHEDULE = 4  # distinct values. With fewer, a round figure such as 1e-05 is exact and not rounded


@dataclass(frozen=True)
class RateResult:
    """One learning rate against another, at the steps that they share."""

    steps: Steps
    observed: Array
    expected: Array
    band: float
    smallest_visible: float  # the band, and what the logs' rounding adds to it at the highest rate
    first_wrong: int | None
    shifted: bool  # they agree once one is moved by a step


def compare(name: str, attempt: Attempt, reference: Attempt, by_hand: float | None, may_shift: bool) -> RateResult:
    """Some tools log the rate before the scheduler's step and others after it. `may_shift` allows for that."""
    steps, observed, expected = shared_points(attempt.traces[name], reference.traces[name])
    band = _PRINTED if by_hand is None else by_hand
    rounding = max(_rounding(name, run) for run in (attempt, reference))
    allowed = band * np.abs(expected) + rounding
    wrong = ~(np.abs(observed - expected) <= allowed)
    shifted = False
    if may_shift and wrong.any():
        shifted = any(_agrees_when_shifted(steps, observed, expected, allowed, shift) for shift in (-1, 1))
    first_wrong = int(wrong.argmax()) if wrong.any() and not shifted else None
    visible = band + rounding / float(np.abs(expected).max(initial=TINY))
    return RateResult(steps, observed, expected, band, visible, first_wrong, shifted)


def _rounding(name: str, attempt: Attempt) -> float:
    distinct = np.unique(sample(attempt.traces[name].sizes[:, 0]))
    place: float = attempt.facts.get("resolution", {}).get(name, 0.0)
    return 0.501 * place if len(distinct) >= _FEWEST_OF_A_SCHEDULE else 0.0


def _agrees_when_shifted(steps: Steps, observed: Array, expected: Array, allowed: Array, shift: int) -> bool:
    if len(steps) < 3:
        return False
    slopes = np.abs(np.diff(expected) / np.diff(steps))
    before, after = np.concatenate([slopes[:1], slopes]), np.concatenate([slopes, slopes[-1:]])
    # Between points that are several steps apart, and beyond the ends, the schedule is known only roughly.
    is_logged = np.isin(steps + shift, steps)
    unknown = np.where(is_logged, 0.0, 2 * np.maximum(before, after))
    unknown[0] = 0.0 if is_logged[0] else max(unknown[0], abs(expected[0]) / max(1, steps[0] - 1))  # from a rate of 0
    return bool((np.abs(observed - np.interp(steps + shift, steps, expected)) <= allowed + unknown).all())
