"""How far healthy runs come apart. `make bench-logs` checks these figures on real runs."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Tolerance:
    """For one kind of curve. Each figure is a relative difference, as `Difference.relative` is."""

    least: float  # a lasting change below this is never a finding
    wander: float  # the most by which long runs that have parted end apart
    passing: float  # what a stretch in the middle may differ by, beyond its noise
    spike: float  # the least that counts as a spike
    early: float  # the band on each of the first points
    early_drift: float  # the share of the curve's own move between points that is added to that by step 100
    early_noise: float = 6.0  # the most that the curves' own scatter adds to the band on those points, as a multiple
    blow_up: float | None = None  # a few points that are this far off are a finding, however soon they pass
    spiky_after: int | None = None  # beyond this step, one point can be far off in a healthy run
    is_evaluation: bool = False  # each point is a mean over many batches, and there may be very few
    by_hand: float | None = None  # the user's band, which replaces those on a lasting change and on the first points


_LOSS = Tolerance(least=0.001, wander=0.007, passing=0.04, spike=0.05, early=0.005, early_drift=0.5, blow_up=0.7)
_EVALUATION = replace(_LOSS, wander=0.01, is_evaluation=True)
_GRAD_NORM = Tolerance(least=0.002, wander=0.25, passing=0.7, spike=1.1, early=0.05, early_drift=3.0, spiky_after=1)
_SPIKY_AFTER_IN_FP32 = 10
_EARLY_IN_FP32 = 0.2  # of that in any other precision, or an unknown one


def of(name: str, precision: str, by_hand: float | None) -> Tolerance:
    """The tolerance for a loss, an evaluation's loss or the gradient norm."""
    tolerance = _LOSS
    if name == "grad_norm":
        tolerance = _GRAD_NORM
    elif name.startswith("eval_loss"):
        tolerance = _EVALUATION
    if precision == "fp32":
        tolerance = replace(tolerance, early=tolerance.early * _EARLY_IN_FP32, early_noise=0.0)
        tolerance = replace(tolerance, spiky_after=_SPIKY_AFTER_IN_FP32) if tolerance.spiky_after else tolerance
    return replace(tolerance, by_hand=by_hand)
