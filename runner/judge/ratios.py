"""A ratio of costs with its interval, from pairs of runs. docs/performance.md gives the reasons."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np

FIRST_TEST = 6  # significance is tested after this many pairs, and then each time that they have doubled
RISK = 0.002  # that an interval misses, at one test, shared among all the ratios of a run
_TRIMMED = 0.15  # of the pairs at each end, since a burst of load spoils a pair altogether
_BETWEEN_PARENTS = 0.012  # the standard deviation of the ratio between two starts of one stack
_LARGEST_LOG = 20.0
_BUDGETS = (24, 48, 96, 192)  # pairs
_BUDGET_S = 300
_SPOT_CHECK_BUDGETS = (6, 12, 24)
_SPOT_CHECK_BUDGET_S = 30


def interval(of_each_pair: Sequence[float], comparisons: int, shared_error: float = 0.0) -> tuple[float, float, float]:
    """The ratio and its two ends: Tukey and McLaughlin's trimmed t interval, on the logarithms.

    `shared_error` is the standard deviation of an error that the pairs have in common, and that their scatter omits.
    """
    from scipy.special import ndtri, stdtrit

    logs = np.sort(np.log(of_each_pair))
    cut = int(_TRIMMED * len(logs))
    kept = logs[cut : len(logs) - cut]
    winsorised = logs.clip(kept[0], kept[-1])
    error = math.sqrt(((winsorised - winsorised.mean()) ** 2).sum() / (len(kept) * (len(kept) - 1)))
    level = 1 - RISK / comparisons / 2
    reach = min(_LARGEST_LOG, math.hypot(error * stdtrit(len(kept) - 1, level), shared_error * ndtri(level)))
    return math.exp(kept.mean()), math.exp(kept.mean() - reach), math.exp(kept.mean() + reach)


def error_of_forking(jobs: Sequence[str]) -> float:
    """The `shared_error` of pairs that were forked in those jobs, one for each pair.

    A job's ranks inherit their parent's layout in memory, which by chance is a little faster or slower than another.
    """
    return _BETWEEN_PARENTS * math.hypot(*Counter(jobs).values()) / len(jobs)


def answer(
    ratio: float, low: float, high: float, threshold: float
) -> Literal["worse", "better", "no worse", "too noisy"]:
    """What a ratio and its interval say about a change of `threshold`."""
    if low > 1 and ratio > 1 + threshold:
        return "worse"
    if high < 1 and ratio < 1 / (1 + threshold):
        return "better"
    return "no worse" if high <= 1 + threshold else "too noisy"


def default_budget(seconds_a_pair: float) -> int:
    """The most pairs for one cell. Short runs get more: they feel every passing load, and are cheap to repeat."""
    return _most_that_fit(_BUDGETS, _BUDGET_S, seconds_a_pair)


def spot_check_budget(seconds_a_pair: float) -> int:
    """The most pairs for a spot check that shows no sign of a slowdown."""
    return _most_that_fit(_SPOT_CHECK_BUDGETS, _SPOT_CHECK_BUDGET_S, seconds_a_pair)


def _most_that_fit(budgets: Sequence[int], limit_s: float, seconds_a_pair: float) -> int:
    fitting = [pairs for pairs in budgets if pairs * seconds_a_pair <= limit_s]
    return max(fitting if seconds_a_pair else [], default=budgets[0])


def next_test(pairs: int, budget: int | None) -> int:
    """The number of pairs at which significance is tested next."""
    needed = FIRST_TEST
    while needed <= pairs:
        needed *= 2
    return min(needed, budget or needed)


def needs_more_than(later_pairs: int, pairs: int, ratio: float, high: float, threshold: float) -> bool:
    """Whether the interval would still be too wide with `later_pairs`, if the ratio and the noise stayed the same."""
    reach = math.log(high / ratio) * pairs / later_pairs  # Student's factor falls about as fast as the square root does
    return reach > (math.log(ratio) if ratio > 1 + threshold else math.log((1 + threshold) / ratio))
