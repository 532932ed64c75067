"""A covering array: few points that between them hold every valid pair of values, and some triples.

It is built greedily and then reduced, with no randomness, so a sweep always has the same cells.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from runner.plan.axes import Axes, Point, Value

Combination = tuple[tuple[str, Value], ...]  # a pair or a triple of (axis, value)
Constraint = Callable[[Axes], object]  # returns something true for a point that violates it

_TRIPLE_WEIGHT = 8  # a pair weighs 1. The triples decide how many points are needed, so they are covered first


@dataclass(frozen=True)
class Triples:
    """Asks for every triple of values among `axes`, in points that also have the values in `where`."""

    axes: tuple[str, ...]
    where: Point


@dataclass(frozen=True)
class Covering:
    """The points of a covering array, and how many valid pairs and triples they cover."""

    points: list[Point]
    pairs: int
    triples: int


def cover(
    values: Mapping[str, list[Value]],
    defaults: Axes,
    triples: Sequence[Triples],
    hard_constraints: list[Constraint],
    soft_constraints: list[Constraint],
) -> Covering:
    """Builds a covering array over the `values` of each axis.

    No point violates a hard constraint. A point that violates a soft one (a sweep's `cover.apart`) covers only the
    combinations that cannot avoid violating it.
    """
    ordered = {name: _default_first(defaults[name], axis_values) for name, axis_values in values.items()}
    return _Builder(ordered, triples, hard_constraints, soft_constraints).build()


class _Builder:
    def __init__(
        self,
        values: Mapping[str, list[Value]],
        triples: Sequence[Triples],
        hard_constraints: list[Constraint],
        soft_constraints: list[Constraint],
    ) -> None:
        self._values = values
        self._default_point = {name: axis_values[0] for name, axis_values in self._values.items()}
        self._hard = hard_constraints
        self._soft = soft_constraints
        self._covered_cache: dict[tuple[Value, ...], list[Combination]] = {}

        # Each valid combination, with the indices of the soft constraints that a point must meet to cover it.
        self._targets: dict[Combination, frozenset[int]] = {}
        for combination in self._all_combinations(triples):
            satisfiable = self._satisfiable_soft_constraints(combination)
            if satisfiable is not None:
                self._targets[combination] = satisfiable
        self._axis_groups = list(dict.fromkeys(_axis_names(combination) for combination in self._targets))

    def build(self) -> Covering:
        points = self._cover_greedily()
        cover_counts = Counter(combination for point in points for combination in self._covered(point))
        self._drop_redundant_points(points, cover_counts)
        self._restore_defaults(points, cover_counts)
        pairs = sum(len(combination) <= 2 for combination in self._targets)
        return Covering(points, pairs=pairs, triples=len(self._targets) - pairs)

    def _all_combinations(self, triples: Sequence[Triples]) -> list[Combination]:
        combinations: list[Combination] = []
        for group in triples:
            combinations += self._combinations(group.axes, 3, group.where)
        varied_axes = [name for name, axis_values in self._values.items() if len(axis_values) > 1]
        combinations += self._combinations(varied_axes, 2, {})
        return list(dict.fromkeys(combinations))

    def _combinations(self, names: Sequence[str], size: int, where: Point) -> Iterator[Combination]:
        fixed = tuple((name, value) for name, value in where.items() if value in self._values[name])
        for chosen in itertools.combinations(names, min(size, len(names))):
            for row in itertools.product(*(self._values[name] for name in chosen)):
                yield (*zip(chosen, row, strict=True), *fixed)

    def _constraints(self, soft_indices: Iterable[int]) -> list[Constraint]:
        return self._hard + [self._soft[index] for index in sorted(soft_indices)]

    def _satisfiable_soft_constraints(self, combination: Combination) -> frozenset[int] | None:
        """Finds the soft constraints that a point with this combination can meet. None if no valid point has it."""
        fixed = dict(combination)
        if self._find_valid_point(self._default_point, fixed, self._hard + self._soft):
            return frozenset(range(len(self._soft)))
        if not self._find_valid_point(self._default_point, fixed, self._hard):
            return None
        satisfiable: list[int] = []
        for index in range(len(self._soft)):
            if self._find_valid_point(self._default_point, fixed, self._constraints([*satisfiable, index])):
                satisfiable.append(index)
        return frozenset(satisfiable)

    def _find_valid_point(self, start: Point, fixed: Point, constraints: list[Constraint]) -> Point | None:
        """Searches near `start` for a point that has the `fixed` values and meets the constraints.

        A violated constraint can only be met by changing an axis that it read, so only those axes are tried.
        """
        point = start | fixed
        violated = next((constraint for constraint in constraints if constraint(point)), None)
        if violated is None:
            return point
        free_axes = [name for name in _axes_read_by(violated, point) if name not in fixed]
        for name in free_axes:
            for value in self._values[name]:
                if value == point[name]:
                    continue
                valid_point = self._find_valid_point(point, fixed | {name: value}, constraints)
                if valid_point:
                    return valid_point
            fixed = fixed | {name: point[name]}
        return None

    def _covered(self, point: Point) -> list[Combination]:
        key = tuple(point.values())
        if key not in self._covered_cache:
            self._covered_cache[key] = self._compute_covered(point)
        return self._covered_cache[key]

    def _compute_covered(self, point: Point) -> list[Combination]:
        violated = {index for index, constraint in enumerate(self._soft) if constraint(point)}
        covered = []
        for names in self._axis_groups:
            combination = tuple([(name, point[name]) for name in names])
            if combination in self._targets and self._targets[combination].isdisjoint(violated):
                covered.append(combination)
        return covered

    def _cover_greedily(self) -> list[Point]:
        points = []
        uncovered = dict.fromkeys(self._targets)  # an ordered set
        while uncovered:
            point = self._best_point(next(iter(uncovered)), uncovered)
            points.append(point)
            for combination in self._covered(point):
                uncovered.pop(combination, None)
        return points

    def _best_point(self, required: Combination, uncovered: Collection[Combination]) -> Point:
        """Finds a point that covers `required`, and changes one axis at a time to cover as much else as it can."""
        constraints = self._constraints(self._targets[required])
        fixed = dict(required)
        best = self._find_valid_point(self._default_point, fixed, constraints)
        assert best is not None
        best_score = self._score(best, uncovered)
        for name in sorted(self._values, key=lambda name: -len(self._values[name])):
            if name in fixed:
                continue
            for value in self._values[name]:
                if value == best[name]:
                    continue
                neighbour = self._find_valid_point(best, fixed | {name: value}, constraints)
                if neighbour and (score := self._score(neighbour, uncovered)) > best_score:
                    best = neighbour
                    best_score = score
        return best

    def _score(self, point: Point, uncovered: Collection[Combination]) -> int:
        newly_covered = (combination for combination in self._covered(point) if combination in uncovered)
        return sum(_TRIPLE_WEIGHT if len(combination) > 2 else 1 for combination in newly_covered)

    def _drop_redundant_points(self, points: list[Point], cover_counts: Counter[Combination]) -> None:
        """Moves what only one point covers into other points, and drops that point, until none can be dropped."""
        previous_size = None
        while len(points) != previous_size:
            previous_size = len(points)
            for index in reversed(range(previous_size)):
                other_points = points[:index] + points[index + 1 :]
                for combination in self._covered_only_by(points[index], cover_counts):
                    if cover_counts[combination] == 1:
                        self._move_combination(combination, other_points, cover_counts)
                if not self._covered_only_by(points[index], cover_counts):
                    dropped = points.pop(index)
                    cover_counts.subtract(self._covered(dropped))

    def _restore_defaults(self, points: list[Point], cover_counts: Counter[Combination]) -> None:
        """Resets each value that adds no coverage. Such cells are easier to read, and more share a reference."""
        for point in points:
            for name, default in self._default_point.items():
                changed = point | {name: default}
                if point[name] != default and _meets_all(self._hard, changed):
                    self._update_if_nothing_lost(point, changed, cover_counts)

    def _covered_only_by(self, point: Point, cover_counts: Counter[Combination]) -> list[Combination]:
        return [combination for combination in self._covered(point) if cover_counts[combination] == 1]

    def _move_combination(
        self, combination: Combination, points: list[Point], cover_counts: Counter[Combination]
    ) -> None:
        """Makes the first of `points` that can do so cover the combination, by changing at most one axis."""
        constraints = self._constraints(self._targets[combination])
        for point in points:
            differing_axes = sum(point[name] != value for name, value in combination)
            if differing_axes > 1:
                continue
            changed = point | dict(combination)
            if _meets_all(constraints, changed) and self._update_if_nothing_lost(point, changed, cover_counts):
                return

    def _update_if_nothing_lost(self, point: Point, changed: Point, cover_counts: Counter[Combination]) -> bool:
        """Updates `point` in place unless a combination would become uncovered. Returns whether it did."""
        before = self._covered(point)
        after = self._covered(changed)
        if any(cover_counts[combination] == 1 for combination in set(before) - set(after)):
            return False
        cover_counts.subtract(before)
        cover_counts.update(after)
        point.update(changed)
        return True


def _default_first(default: Value, values: list[Value]) -> list[Value]:
    """With the default first, a point keeps it wherever another value would cover nothing more."""
    return sorted(values, key=lambda value: value != default)


def _axis_names(combination: Combination) -> tuple[str, ...]:
    return tuple(name for name, _ in combination)


def _meets_all(constraints: list[Constraint], point: Point) -> bool:
    return not any(constraint(point) for constraint in constraints)


def _axes_read_by(constraint: Constraint, point: Point) -> list[str]:
    recorder = _ReadRecorder(point)
    constraint(recorder)
    return list(recorder.names_read)


class _ReadRecorder(dict[str, Value]):
    """A point that records which of its axes are read, in order."""

    def __init__(self, point: Point) -> None:
        super().__init__(point)
        self.names_read: dict[str, None] = {}

    def __getitem__(self, name: str) -> Value:
        self.names_read[name] = None
        return super().__getitem__(name)
