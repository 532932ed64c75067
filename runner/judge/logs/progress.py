"""Whether a log shows training at all. Two runs that fail in the same way agree, and that shows nothing."""

from __future__ import annotations

import numpy as np

from runner.judge.logs.difference import sample, scatter, stretches
from runner.store.attempt import Array, Attempt

_CONSTANT = 5e-4  # relative, as the next three are
_A_FALL = 0.04
_LEVEL = 0.005
_QUIET = 0.01  # a model that has learnt nothing has nearly the same loss on every batch
_STEPS_TO_LEARN = 200
_EXPLODED = 100.0  # times a loss that has no scale of its own


def failure(attempt: Attempt) -> str | None:
    """`diverge` or `never move`. None for a run that may be training."""
    losses = attempt.traces["loss"].sizes[:, 0]
    if not np.isfinite(losses).all() or _diverges(losses):
        return "diverge"
    return "never move" if len(losses) > 2 and _never_moves(attempt, losses) else None


def _levels(losses: Array) -> list[float]:
    return [float(np.median(sample(losses[start:stop]))) for start, stop in stretches(len(losses), 3, most=10)]


def _diverges(losses: Array) -> bool:
    """It ends at over twice its lowest level, or a quarter above where it began, by more than batches differ."""
    levels = _levels(losses) if len(losses) >= 6 else losses.tolist()
    first, lowest = levels[0], min(levels)
    last = max(levels[-1], float(np.min(losses[-3:])))
    if losses.min() <= 0:  # as in reinforcement learning
        return last > _EXPLODED * max(float(np.abs(losses[:10]).max()), 0.1)
    noise = 3 * min(scatter(losses[: len(losses) // 2]), scatter(losses))
    return last - lowest > max(lowest, first / 4, noise) or last - first > max(first / 4, noise)


def _never_moves(attempt: Attempt, losses: Array) -> bool:
    levels = _levels(losses)
    # A gradient norm of 0 is also what some tools log when they have not computed one.
    falls = levels[-1] < levels[0] - max(scatter(losses), _A_FALL * abs(levels[0]))
    if not falls and (_is_zero(attempt, "grad_norm") or _is_zero(attempt, "lr")):
        return True
    size = float(np.abs(losses).max())
    if size < _CONSTANT:  # as in GRPO, where the loss stays at zero and the gradients do not
        return "grad_norm" not in attempt.traces
    later = losses[len(losses) // 10 :]
    if np.ptp(later) <= _CONSTANT * size and np.ptp(losses) <= _A_FALL * size:
        return True
    steps = attempt.traces["loss"].steps
    is_a_long_run_from_its_start = steps[0] <= _STEPS_TO_LEARN // 2 and steps[-1] >= _STEPS_TO_LEARN and len(levels) > 2
    stays_level = (
        np.ptp([losses[0], *levels]) <= _LEVEL * size + 3 * scatter(losses) and np.ptp(levels) <= _LEVEL * size
    )
    return bool(is_a_long_run_from_its_start and stays_level and scatter(losses) <= _QUIET * size)


def _is_zero(attempt: Attempt, name: str) -> bool:
    trace = attempt.traces.get(name)
    return trace is not None and len(trace.steps) > 2 and not trace.sizes.any()
