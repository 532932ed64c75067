"""Finds spikes that one run has and the other does not. Healthy runs have a few, and neither has many more."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from runner.judge.logs.difference import Difference, Steps, sample, scatter
from runner.judge.logs.tolerances import Tolerance
from runner.store.attempt import Array

_NEIGHBOURS = 5  # on each side
_SCATTERS = 6.0
_QUIET = 0.25  # the quantile of the differences that stands for the points without a spike
_QUIET_IN_DEVIATIONS = 0.32  # what that is for normal noise
_EPISODES = 100  # spikes within a hundredth of the run are one episode
_FEWEST = 3
_FOR_EACH_OF_THE_BASELINES = 3


@dataclass(frozen=True)
class Spikes:
    """The spikes of the run that is judged."""

    points: Steps  # their places among the difference's points
    of_the_baseline: int  # how many of half that size or more the other run has
    repeated: bool  # they are too many to be chance


def find(difference: Difference, tolerance: Tolerance) -> Spikes:
    """A spike is a point where the runs are much further apart than nearby. It belongs to the one that has moved."""
    relative = difference.relative
    least = max(tolerance.spike, _SCATTERS * _noise(relative), tolerance.by_hand or 0.0)
    points = np.flatnonzero(np.abs(relative) > least / 2 + difference.rounding)
    if len(relative) <= _NEIGHBOURS or not len(points):
        return Spikes(points[:0], 0, False)
    heights = np.abs(relative[points]) - np.quantile(np.abs(_around(relative, points)), _QUIET, axis=1)
    points, heights = points[heights > least / 2], heights[heights > least / 2]
    of_both = np.hstack([_around(difference.observed, points), _around(difference.expected, points)])
    usual = np.median(of_both, axis=1)
    is_ours = np.abs(difference.observed[points] - usual) > np.abs(difference.expected[points] - usual)

    height = least
    while (ours := points[is_ours & (heights > height)]).size >= _FEWEST:
        theirs = points[~is_ours & (heights > height / 2)]
        if _episodes(ours, len(relative)) >= _FEWEST + _FOR_EACH_OF_THE_BASELINES * _episodes(theirs, len(relative)):
            return Spikes(ours, len(theirs), True)
        height *= 2
    return Spikes(points[is_ours & (heights > least)], int((~is_ours).sum()), False)


def _noise(relative: Array) -> float:
    """Frequent spikes raise the scatter from point to point. They do not raise the spread of the quieter points."""
    quiet_spread = float(np.quantile(np.abs(sample(relative)), _QUIET)) / _QUIET_IN_DEVIATIONS
    return min(scatter(relative), quiet_spread)


def _around(values: Array, points: Steps) -> Array:
    """A row for each of those points, with its value and its neighbours'."""
    around: Array = sliding_window_view(np.pad(values, _NEIGHBOURS, mode="reflect"), 2 * _NEIGHBOURS + 1)[points]
    return around


def _episodes(points: Steps, length: int) -> int:
    """Points that follow each other closely are counted once."""
    beginnings = points[np.diff(points, prepend=-2) > 1]
    episodes = 0
    last = -np.inf
    for point in beginnings.tolist():
        if point - last > length // _EPISODES:
            episodes += 1
            last = point
    return episodes
