"""Finds where a sequence changes, when some of its points cannot be read. Pure."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

# For each index: True if it is like the last point, False if like the first, and None if it cannot be told.
Probe = Callable[[list[int]], Sequence[bool | None]]


@dataclass(frozen=True)
class Boundary:
    before: int
    after: int  # whatever lies between could not be read
    returns: int | None = None  # a later point that is like the first again


def boundary(length: int, probe: Probe, width: int = 1) -> Boundary:
    """The first change that is seen. The two ends are known."""
    seen: dict[int, bool | None] = {0: False, length - 1: True}
    while True:
        after = min(at for at, changed in seen.items() if changed)
        before = max(at for at, changed in seen.items() if changed is False and at < after)
        if not (picks := _picks(range(before + 1, after), seen, width)):
            return Boundary(before, after, min((at for at in seen if at > after and seen[at] is False), default=None))
        seen |= zip(picks, probe(picks), strict=True)


def needed(count: int, probe: Callable[[list[frozenset[int]]], Sequence[bool | None]], width: int = 1) -> list[int]:
    """Which of the changes it takes, where all of them together do it and none does not.

    Each search finds the shortest run from the first change that will do, whose last member is then needed.
    """
    found, doubtful = frozenset[int](), list[int]()
    while count:
        runs = [found | frozenset(range(size)) for size in range(count + 1)]
        edge = boundary(len(runs), lambda picks: probe([runs[at] for at in picks]), width)  # noqa: B023
        found, count = found | frozenset(range(edge.before, edge.after)), edge.before
        doubtful += range(edge.before, edge.after) if edge.after > edge.before + 1 else ()
        if count and probe([found])[0]:
            break
    for one in doubtful:  # they came in together, since the runs between could not be read
        if len(found) > 1 and probe([found - {one}])[0]:
            found -= {one}
    return sorted(found)


def _picks(within: range, seen: dict[int, bool | None], width: int) -> list[int]:
    """Evenly through the longest stretches that are untried, since unreadable points tend to come in runs."""
    stretches = [list(run) for tried, run in itertools.groupby(within, seen.__contains__) if not tried]
    shares = [0] * len(stretches)
    for _ in range(min(width, sum(map(len, stretches)))):
        shares[max(range(len(stretches)), key=lambda at: (len(stretches[at]) - shares[at]) / (shares[at] + 1))] += 1
    return [
        stretch[(len(stretch) + 1) * part // (share + 1) - 1]
        for stretch, share in zip(stretches, shares, strict=True)
        for part in range(1, share + 1)
    ]
