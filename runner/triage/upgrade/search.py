"""The order in which sets of versions are tried. It runs nothing itself.

Faults come and go between releases, so a release is never judged by its neighbours.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

Moves = dict[str, str]  # by package, the version of each that leaves the baseline's
Releases = Mapping[str, Sequence[str]]  # by package, the most important first: its newer releases, the newest first
Qualifies = Callable[[list[Moves]], list[bool]]  # it is asked about some sets more than once


def newest_set(releases: Releases, qualifies: Qualifies, width: int = 1) -> Moves:
    """A set that qualifies, and in which no one package can move further. Empty if none can move at all.

    It asks about up to `width` sets at a time. When it returns, it has asked about every `newer_sets` of the result.
    """
    current = _first_that_qualifies(_first_guesses(releases), qualifies, width) or {}
    has_moved = True
    while has_moved:  # a release that failed may pass once another package has moved
        has_moved = False
        for package in releases:
            if better := _first_that_qualifies(newer_sets(releases, current, package), qualifies, width):
                current = better
                has_moved = True
    return current


def newer_sets(releases: Releases, current: Moves, package: str) -> list[Moves]:
    """`current` with each newer release of one package, the newest first."""
    newer = list(releases[package])
    if package in current:
        newer = newer[: newer.index(current[package])]
    return [current | {package: release} for release in newer]


def _first_guesses(releases: Releases) -> list[Moves]:
    """All at their newest, and then all but one. New releases often work only together."""
    newest = {package: versions[0] for package, versions in releases.items() if versions}
    all_but_one = [{name: newest[name] for name in newest if name != left} for left in reversed(newest)]
    return [moves for moves in (newest, *all_but_one) if moves]


def _first_that_qualifies(sets: list[Moves], qualifies: Qualifies, width: int) -> Moves | None:
    for start in range(0, len(sets), width):
        batch = sets[start : start + width]
        for moves, passed in zip(batch, qualifies(batch), strict=True):
            if passed:
                return moves
    return None
