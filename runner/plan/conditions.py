"""Conditions on a cell's axes, as exclusions, known issues and waivers write them: `{hpz: ">1", zero_stage: 3}`."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass

from runner.errors import UsageError
from runner.plan import axes, options
from runner.plan.axes import Axes, AxisSet, Value

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Clause:
    """A test of one axis, such as `hpz>1`."""

    axis: str
    relation: str  # "=", "!=" or an ordering
    values: tuple[Value, ...]

    def holds(self, cell: Axes) -> bool:
        """Tells whether a cell with these axes passes the test."""
        value = axes.value_of(cell, self.axis)
        if self.relation in _ORDERINGS:
            compare = _ORDERINGS[self.relation]
            return isinstance(value, int) and compare(value, int(self.values[0]))
        if self.relation == "=":
            return value in self.values
        return value not in self.values

    def __str__(self) -> str:
        return f"{self.axis}{self.relation}{','.join(map(str, self.values))}"


Condition = tuple[Clause, ...]


def parse(raw: Mapping[str, object], where: str, axis_set: AxisSet = axes.BUILT_IN) -> Condition:
    """Reads a condition from YAML, or raises UsageError. `where` names its source in the message."""
    return tuple(_parse_clause(name, value, where, axis_set) for name, value in options.with_dotted_names(raw).items())


def holds(condition: Condition, cell: Axes) -> bool:
    """Tells whether a cell with these axes meets every clause."""
    return all(clause.holds(cell) for clause in condition)


def example(condition: Condition) -> dict[str, Value]:
    """Returns axes that meet the condition: for each clause, the first value that passes."""
    point = {}
    for clause in condition:
        axis = axes.BUILT_IN.find(clause.axis, "when")
        if clause.relation == "=":
            values = clause.values
        elif options.is_option(clause.axis):
            operand = clause.values[0]
            values = (operand + 1, operand - 1) if isinstance(operand, int) else ("true", "false")
        elif axis.takes_counts:
            values = (1, 2, 4, 8, *axis.choices)
        else:
            values = axis.choices
        point[clause.axis] = next(value for value in values if clause.holds({clause.axis: value}))
    if point.get("router_loss") == "true" or point.get("parallel") in ("autoep", "moe"):
        point.setdefault("model", "tiny-moe")  # the default model has no router
    return point


def _parse_clause(name: str, raw: object, where: str, axis_set: AxisSet) -> Clause:
    comparison = re.fullmatch(r"\s*(<=|>=|!=|<|>)\s*(.+?)\s*", raw) if isinstance(raw, str) else None
    if comparison is None:
        return Clause(name, "=", tuple(axis_set.parse_all(name, raw, where)))
    relation, operand = comparison.groups()
    if relation == "!=":
        return Clause(name, relation, (axis_set.parse(name, operand, where),))
    takes_numbers = options.is_option(name) or isinstance(axis_set.find(name, where).default, int)
    if not takes_numbers or not operand.isdecimal():
        raise UsageError(f"{where}.{name}: '{raw}' cannot be ordered. Use {relation} with a whole-number axis.")
    return Clause(name, relation, (int(operand),))
