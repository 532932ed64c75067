"""Binary searches that still work when some points give no answer. They run nothing themselves."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

# For each index: True if it is like the last point, False if like the first, and None if it gives no answer.
Probe = Callable[[list[int]], Sequence[bool | None]]
# For each set of changes: True if it has the effect, False if it does not, and None if it gives no answer.
SetProbe = Callable[[list[frozenset[int]]], Sequence[bool | None]]


@dataclass(frozen=True)
class Boundary:
    """Where a sequence changes. Any points between `before` and `after` gave no answer."""

    before: int
    after: int
    reverts: int | None = None  # a later point that is like the first again


def boundary(length: int, probe: Probe, width: int = 1) -> Boundary:
    """Finds the first change that it sees in a sequence whose ends differ. It probes `width` points at a time."""
    results: dict[int, bool | None] = {0: False, length - 1: True}
    while True:
        unchanged = [index for index, changed in results.items() if changed is False]
        after = min(index for index, changed in results.items() if changed)
        before = max(index for index in unchanged if index < after)
        indices = _next_indices(range(before + 1, after), results, width)
        if not indices:
            reverts = min((index for index in unchanged if index > after), default=None)
            return Boundary(before, after, reverts)
        results.update(zip(indices, probe(indices), strict=True))


def needed(count: int, probe: SetProbe, width: int = 1) -> list[int]:
    """Finds which of `count` changes an effect needs, given that it shows with all of them and not with none.

    Each round finds the shortest prefix of the changes that has the effect. The last change in it is needed.
    """
    required: frozenset[int] = frozenset()
    unconfirmed: list[int] = []
    remaining = count
    while remaining:
        edge = boundary(remaining + 1, functools.partial(_probe_prefixes, probe, required), width)
        added = range(edge.before, edge.after)
        required |= frozenset(added)
        if len(added) > 1:  # they were added together, since the prefixes between gave no answer
            unconfirmed += added
        remaining = edge.before
        if remaining and probe([required])[0]:
            break
    for change in unconfirmed:
        if len(required) > 1 and probe([required - {change}])[0]:
            required -= {change}
    return sorted(required)


def _probe_prefixes(probe: SetProbe, required: frozenset[int], sizes: list[int]) -> Sequence[bool | None]:
    return probe([required | frozenset(range(size)) for size in sizes])


def _next_indices(within: range, results: dict[int, bool | None], width: int) -> list[int]:
    """Spreads up to `width` probes evenly over the longest untried gaps, since points without an answer cluster."""
    gaps = [list(indices) for tried, indices in itertools.groupby(within, lambda index: index in results) if not tried]
    probes_in_gap = [0] * len(gaps)

    def spacing(gap_number: int) -> float:
        probes = probes_in_gap[gap_number]
        return (len(gaps[gap_number]) - probes) / (probes + 1)

    untried = sum(len(gap) for gap in gaps)
    for _ in range(min(width, untried)):
        widest = max(range(len(gaps)), key=spacing)
        probes_in_gap[widest] += 1

    indices = []
    for gap, probes in zip(gaps, probes_in_gap, strict=True):
        for number in range(1, probes + 1):
            indices.append(gap[(len(gap) + 1) * number // (probes + 1) - 1])
    return indices
