"""The factors of a matrix, whose product gives its points. A factor is one axis, or a group of paired axes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from runner.errors import UsageError
from runner.plan import options
from runner.plan.axes import AxisSet, Point, Value

Factor = list[Point]  # rows that all set the same axes. A point takes one row from each factor


def build_factors(
    axis_set: AxisSet, unpaired: dict[str, list[Value]], paired: list[Factor], overrides: dict[str, list[Value]]
) -> list[Factor]:
    """Returns a factor for each unpaired axis, and then the paired groups, narrowed by the command line.

    `unpaired` includes the command line's `overrides`. Raises UsageError if the sweep sets an axis twice.
    """
    paired_factors = []
    paired_axes: set[str] = set()
    for rows in paired:
        for name in list(rows[0]):
            if name in paired_axes or (name in unpaired and name not in overrides):
                raise UsageError(f"{name} is paired, and is also in the matrix or another pair. Keep it in one.")
            if name in overrides:
                rows = _narrow(rows, name, overrides[name])
        paired_axes.update(rows[0])
        paired_factors.append(rows)

    single_factors = []
    for name in (*axis_set, *filter(options.is_option, unpaired)):
        if name in unpaired and name not in paired_axes:
            single_factors.append([{name: value} for value in unpaired[name]])
    return single_factors + paired_factors


def parse_paired(axis_set: AxisSet, group: Mapping[str, Any]) -> Factor:
    """Reads one entry of a sweep's `paired`. Raises UsageError unless its axes have equally many values."""
    columns = {
        name: axis_set.parse_all(name, values, "paired") for name, values in options.with_dotted_names(group).items()
    }
    if len({len(values) for values in columns.values()}) != 1:
        counts = ", ".join(f"{name} has {len(values)}" for name, values in columns.items())
        raise UsageError(f"Paired axes need the same number of values, but {counts or 'a pair is empty'}.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def factor_axes(factors: list[Factor]) -> set[str]:
    """Returns the names of the axes that the factors set."""
    return {name for factor in factors for name in factor[0]}


def merge(*rows: Point) -> Point:
    """Joins rows into one point. A later row's value wins."""
    return {name: value for row in rows for name, value in row.items()}


def _narrow(rows: Factor, name: str, values: list[Value]) -> Factor:
    if set(values) <= {row[name] for row in rows}:
        return [row for row in rows if row[name] in values]
    # A new value has nothing to be paired with, so the axis leaves the group.
    return [{axis: value for axis, value in row.items() if axis != name} for row in rows]
