"""Expands a sweep's axes, pairs, exclusions and extra cells into points."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

from runner.errors import UsageError
from runner.plan import axes, conditions
from runner.plan.axes import Value
from runner.plan.settings import Settings

MAX_POINTS = 100_000
Point = dict[str, Value]


def expand(settings: Settings, narrowed: Mapping[str, list[str]]) -> list[Point]:
    """`narrowed` holds the command line's `matrix.*`, which replaces the sweep's values wherever they stand."""
    given = {name: _distinct(axes.parse_all(name, values, "matrix")) for name, values in narrowed.items()}
    free = {name: _distinct(axes.parse_all(name, values, "matrix")) for name, values in settings.matrix.items()}
    factors = _factors(free | given, [_pairs(group) for group in settings.paired], given)
    size = math.prod(len(factor) for factor in factors)
    if size > MAX_POINTS:
        raise UsageError(f"The matrix has {size:,} points, above the limit of {MAX_POINTS:,}. Split the sweep.")

    product = [_merge(axes.DEFAULTS, *parts) for parts in itertools.product(*factors)]
    exclusions = [conditions.parse(exclusion, "exclude") for exclusion in settings.exclude]
    points = [point for point in product if not any(conditions.holds(one, point) for one in exclusions)]
    for extra in settings.include:
        point = product[0] | {name: axes.parse(name, value, "include") for name, value in extra.items()}
        if all(point[name] in values for name, values in given.items()):
            points.append(point)
    if not points:
        raise UsageError("The sweep's exclusions leave no cells. Widen the matrix, or drop them with exclude=[].")
    return points


def _factors(
    free: dict[str, list[Value]], paired: list[list[Point]], given: dict[str, list[Value]]
) -> list[list[Point]]:
    factors, taken = [], set[str]()
    for rows in paired:
        for name in list(rows[0]):
            if name in taken or (name in free and name not in given):
                raise UsageError(f"{name} is paired, and is also in the matrix or another pair. Keep it in one.")
            if name in given and set(given[name]) <= {row[name] for row in rows}:
                rows = [row for row in rows if row[name] in given[name]]
            elif name in given:  # a new value has no partner, so the axis leaves the pair
                rows = [{key: value for key, value in row.items() if key != name} for row in rows]
        taken |= set(rows[0])
        factors.append(rows)
    unpaired = [name for name in axes.AXES if name in free and name not in taken]
    return [[{name: value} for value in free[name]] for name in unpaired] + factors


def _pairs(group: Mapping[str, Any]) -> list[Point]:
    columns = {name: axes.parse_all(name, values, "paired") for name, values in group.items()}
    if len({len(values) for values in columns.values()}) != 1:
        counts = ", ".join(f"{name} has {len(values)}" for name, values in columns.items())
        raise UsageError(f"Paired axes need the same number of values, but {counts or 'a pair is empty'}.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _merge(*parts: Point) -> Point:
    return {name: value for part in parts for name, value in part.items()}


def _distinct(values: list[Value]) -> list[Value]:
    return list(dict.fromkeys(values))
