"""Decides whether one curve differs from another by more than healthy runs do, and in what way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from runner.judge.deviation import CLEARLY_NEARER
from runner.judge.logs import first_points, spikes, windows
from runner.judge.logs.difference import Difference, stretches
from runner.judge.logs.spikes import Spikes
from runner.judge.logs.tolerances import Tolerance
from runner.judge.logs.windows import Window, Windows
from runner.store.attempt import Array

Kind = Literal["early", "lasting", "passing", "spikes"]

_FEW_POINTS = 20
_FAR_OUTSIDE = 3.0
_OFTEN_APART = 0.1  # the share of the points


@dataclass(frozen=True)
class Departure:
    """How a curve has left the one that it is held to."""

    kind: Kind
    point: int  # where it begins, among the difference's points
    window: Window  # that is outside its band


@dataclass(frozen=True)
class CurveResult:
    """One curve against another."""

    difference: Difference
    tolerance: Tolerance
    departure: Departure | None
    endings: list[Window]
    early_bands: Array  # for each of the first points
    spikes: Spikes
    starts_differently: bool

    @property
    def smallest_visible(self) -> float:
        """The smallest lasting change that would have been a finding."""
        return windows.smallest_visible(self.endings)

    @property
    def parts_at(self) -> int | None:
        """The step from which the curves are often further apart than the least band, even if that is only noise."""
        is_apart = np.abs(self.difference.relative) > self.tolerance.least + self.difference.rounding
        if is_apart.mean() < _OFTEN_APART:
            return None
        before_each = np.concatenate([[0.0], np.cumsum(is_apart - _OFTEN_APART)[:-1]])
        return int(self.difference.steps[before_each.argmin()])


def compare(
    difference: Difference,
    tolerance: Tolerance,
    repeats: Sequence[Difference],
    of_the_loss: CurveResult | None = None,
    is_seeded: bool = False,
    starts_differently: bool = False,
) -> CurveResult:
    """`of_the_loss` is the result for the same runs' training loss, unless this curve is that loss.

    With `is_seeded`, the job is known to start alike each time, so that another start is a fault. With
    `starts_differently`, these two runs are already known not to.
    """
    measured = Windows(difference, tolerance, of_the_loss.difference if of_the_loss else difference, repeats)
    early_bands = first_points.bands(difference, tolerance, measured.loss, repeats)
    start = measured.steady_start()
    if start and start.excess > 1:
        early_bands[: start.stop] = np.minimum(early_bands[: start.stop], start.band)
    over = first_points.excess(difference, tolerance, early_bands)
    if of_the_loss:
        starts_differently = of_the_loss.starts_differently
    elif not (is_seeded or start or starts_differently):
        starts_differently = first_points.differs_at_the_start(difference, tolerance, over)

    endings = measured.endings()
    found_spikes = spikes.find(difference, tolerance)
    departure = None
    if found_spikes.repeated:
        highest = int(found_spikes.points[np.abs(difference.relative[found_spikes.points]).argmax()])
        window = Window(highest, highest + 1, float(difference.relative[highest]), tolerance.spike)
        departure = Departure("spikes", int(found_spikes.points[0]), window)
    if (over > 1).any() and not starts_differently:
        point = int((over > 1).argmax())
        if departure is None or point < departure.point:
            window = Window(point, point + 1, float(difference.relative[point]), float(early_bands[point]))
            departure = Departure("early", point, window)
    if departure is None:
        departure = _in_a_window(difference, endings, [*measured.middle(), *measured.blow_ups()])
        noise_is_uncertain = starts_differently and len(measured.loss) < _FEW_POINTS
        if departure and noise_is_uncertain and departure.window.excess < _FAR_OUTSIDE:
            departure = None
    return CurveResult(difference, tolerance, departure, endings, early_bands, found_spikes, starts_differently)


def _in_a_window(difference: Difference, endings: list[Window], middle: list[Window]) -> Departure | None:
    if window := windows.lasting(endings):
        return Departure("lasting", _onset(difference, window), window)
    window = next((window for window in middle if window.excess > 1), None)
    return Departure("passing", _onset(difference, window), window) if window else None


def _onset(difference: Difference, window: Window) -> int:
    """The point from which the difference stays on the window's side of half its band, as nearly as any does."""
    size = abs(window.level)
    towards = (np.sign(window.level) * difference.relative[: window.stop]).clip(-2 * size, 2 * size)
    before_each = np.concatenate([[0.0], np.cumsum(towards - window.band / 2)[:-1]])
    return int(before_each.argmin())


def grows(difference: Difference, departure: Departure) -> bool:
    """Whether a lasting difference is a drift, and not an offset."""
    thirds = stretches(len(difference) - departure.point, 1, most=3)
    levels = [abs(difference.level(departure.point + start, departure.point + stop)) for start, stop in thirds]
    return levels[-1] > 1.5 * levels[0]


def is_clearly_nearer(new: CurveResult, old: CurveResult) -> bool:
    """Whether `new` is at most half as far from its reference as `old` is, and in no stretch clearly further."""
    if not np.array_equal(new.difference.steps, old.difference.steps):
        return False
    ours, theirs = np.abs(new.difference.relative), np.abs(old.difference.relative)
    allowed = new.endings[-1].band
    bounds = stretches(len(ours), 1)
    nowhere_further = all(ours[start:stop].max() <= max(theirs[start:stop].max(), allowed) for start, stop in bounds)
    return bool(nowhere_further and np.linalg.norm(ours) <= CLEARLY_NEARER * np.linalg.norm(theirs))
