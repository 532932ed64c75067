"""A covering array: few points that between them hold every valid pair of values, and some triples.

It is built greedily and then thinned, with no randomness, so a sweep always has the same cells.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from runner.plan.axes import AXES, Axes, Value

Point = dict[str, Value]
Combination = tuple[tuple[str, Value], ...]
Objection = Callable[[Axes], object]  # true of a point that it rules out

_WORTH_OF_A_TRIPLE = 8  # in pairs. Triples set the least number of points, and pairs can ride along


@dataclass(frozen=True)
class Triples:
    axes: tuple[str, ...]
    where: Point


@dataclass(frozen=True)
class Covering:
    points: list[Point]
    pairs: int
    triples: int


def cover(
    values: Mapping[str, list[Value]], triples: Sequence[Triples], rules: list[Objection], apart: list[Objection]
) -> Covering:
    """A point that something in `apart` objects to counts only for combinations that cannot avoid that."""
    return _Builder(values, triples, rules, apart).build()


class _Builder:
    def __init__(
        self,
        values: Mapping[str, list[Value]],
        triples: Sequence[Triples],
        rules: list[Objection],
        apart: list[Objection],
    ) -> None:
        # Each axis's default comes first, so that a point is plain wherever it gains nothing by being otherwise.
        self._values = {name: sorted(own, key=AXES[name].default.__ne__) for name, own in values.items()}
        self._plain = {name: own[0] for name, own in self._values.items()}
        self._rules, self._apart = rules, apart
        self._known: dict[tuple[Value, ...], list[Combination]] = {}
        varied = [name for name, own in self._values.items() if len(own) > 1]
        wanted = [one for group in triples for one in self._combinations(group.axes, 3, group.where)]
        wanted += self._combinations(varied, 2, {})
        self._avoids = {one: avoid for one in dict.fromkeys(wanted) if (avoid := self._avoidable(one)) is not None}
        self._shapes = list(dict.fromkeys(tuple(name for name, _ in one) for one in self._avoids))

    def build(self) -> Covering:
        open_ones, points = dict.fromkeys(self._avoids), []
        while open_ones:
            points.append(self._best_point(next(iter(open_ones)), open_ones))
            for one in self._covered(points[-1]):
                open_ones.pop(one, None)
        pairs = sum(len(one) <= 2 for one in self._avoids)
        return Covering(self._thin(points), pairs, len(self._avoids) - pairs)

    def _combinations(self, names: Sequence[str], size: int, where: Point) -> Iterator[Combination]:
        fixed = tuple((name, value) for name, value in where.items() if value in self._values[name])
        for chosen in itertools.combinations(names, min(size, len(names))):
            for row in itertools.product(*(self._values[name] for name in chosen)):
                yield (*zip(chosen, row, strict=True), *fixed)

    def _avoidable(self, combination: Combination) -> frozenset[int] | None:
        """Which of `apart` a point can stay clear of and still hold this. None where no valid point holds it."""
        fixed = dict(combination)
        if self._complete(self._plain, fixed, self._rules + self._apart):
            return frozenset(range(len(self._apart)))
        if not self._complete(self._plain, fixed, self._rules):
            return None
        kept: list[int] = []
        for index in range(len(self._apart)):
            if self._complete(self._plain, fixed, self._rules + [self._apart[at] for at in (*kept, index)]):
                kept.append(index)
        return frozenset(kept)

    def _complete(self, start: Point, fixed: Point, objections: list[Objection]) -> Point | None:
        """A valid point near `start` that holds `fixed`. To lift an objection, an axis that it read must change."""
        point = start | fixed
        objection = next((one for one in objections if one(point)), None)
        if objection is None:
            return point
        watched = _Watched(point)
        objection(watched)
        for name in [name for name in watched.read if name not in fixed]:
            for value in self._values[name]:
                if value != point[name] and (found := self._complete(point, fixed | {name: value}, objections)):
                    return found
            fixed = fixed | {name: point[name]}
        return None

    def _covered(self, point: Point) -> list[Combination]:
        key = tuple(point.values())
        if key not in self._known:
            self._known[key] = self._find_covered(point)
        return self._known[key]

    def _find_covered(self, point: Point) -> list[Combination]:
        met = {index for index, objection in enumerate(self._apart) if objection(point)}
        held = (tuple([(name, point[name]) for name in shape]) for shape in self._shapes)
        return [one for one in held if one in self._avoids and self._avoids[one].isdisjoint(met)]

    def _best_point(self, seed: Combination, open_ones: Mapping[Combination, None]) -> Point:
        def gain(point: Point) -> int:
            return sum(_WORTH_OF_A_TRIPLE if len(one) > 2 else 1 for one in self._covered(point) if one in open_ones)

        objections = self._rules + [self._apart[index] for index in sorted(self._avoids[seed])]
        fixed = dict(seed)
        point = self._complete(self._plain, fixed, objections)
        assert point is not None
        best = gain(point)
        for name in sorted(self._values, key=lambda name: -len(self._values[name])):
            for value in self._values[name] if name not in fixed else []:
                other = self._complete(point, fixed | {name: value}, objections) if value != point[name] else None
                if other and (score := gain(other)) > best:
                    point, best = other, score
        return point

    def _thin(self, points: list[Point]) -> list[Point]:
        """Moves what only a late point holds into the others' spare axes, until no point can be dropped."""
        holders = Counter(one for point in points for one in self._covered(point))
        size = None
        while size != len(points):
            size = len(points)
            for index in reversed(range(size)):
                hosts = points[:index] + points[index + 1 :]
                for combination in self._only_in(points[index], holders):
                    if holders[combination] == 1:
                        self._rehouse(combination, hosts, holders)
                if not self._only_in(points[index], holders):
                    holders.subtract(self._covered(points.pop(index)))
        for point in points:  # a plain cell is easier to read, and more cells then share a reference
            for name, value in self._plain.items():
                if point[name] != value and not any(rule(point | {name: value}) for rule in self._rules):
                    self._change(point, point | {name: value}, holders)
        return points

    def _only_in(self, point: Point, holders: Counter[Combination]) -> list[Combination]:
        return [one for one in self._covered(point) if holders[one] == 1]

    def _rehouse(self, combination: Combination, hosts: list[Point], holders: Counter[Combination]) -> None:
        objections = self._rules + [self._apart[index] for index in sorted(self._avoids[combination])]
        for host in hosts:
            if sum(host[name] != value for name, value in combination) > 1:
                continue
            changed = host | dict(combination)
            if not any(objection(changed) for objection in objections) and self._change(host, changed, holders):
                return

    def _change(self, point: Point, changed: Point, holders: Counter[Combination]) -> bool:
        """In place, if nothing is lost by it."""
        before, after = self._covered(point), self._covered(changed)
        if any(holders[one] == 1 for one in set(before) - set(after)):
            return False
        holders.subtract(before)
        holders.update(after)
        point.update(changed)
        return True


class _Watched(dict[str, Value]):
    def __init__(self, point: Point) -> None:
        super().__init__(point)
        self.read: dict[str, None] = {}

    def __getitem__(self, name: str) -> Value:
        self.read[name] = None
        return super().__getitem__(name)
