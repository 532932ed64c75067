"""Conditions on a cell's axes, as exclusions, known issues and waivers write them: `{hpz: ">1", zero_stage: 3}`."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass

from runner.errors import UsageError
from runner.plan import axes
from runner.plan.axes import Axes, Value

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Clause:
    axis: str
    relation: str  # "=", "!=" or an ordering
    values: tuple[Value, ...]

    def holds(self, cell: Axes) -> bool:
        value = cell[self.axis] if self.axis in cell else axes.DEFAULTS[self.axis]  # a run from before this axis
        if self.relation in _ORDERINGS:
            return isinstance(value, int) and _ORDERINGS[self.relation](value, int(self.values[0]))
        return (value in self.values) == (self.relation == "=")

    def __str__(self) -> str:
        return f"{self.axis}{self.relation}{','.join(map(str, self.values))}"


Condition = tuple[Clause, ...]


def parse(given: Mapping[str, object], where: str) -> Condition:
    return tuple(_clause(name, value, where) for name, value in given.items())


def holds(condition: Condition, cell: Axes) -> bool:
    return all(clause.holds(cell) for clause in condition)


def example(condition: Condition) -> dict[str, Value]:
    """The first value of each axis that meets it."""
    found = {}
    for clause in condition:
        axis = axes.AXES[clause.axis]
        counts = (1, 2, 4, 8) if axis.counts else ()
        tried = clause.values if clause.relation == "=" else (*counts, *axis.choices)
        found[clause.axis] = next(value for value in tried if clause.holds({clause.axis: value}))
    return found


def _clause(name: str, given: object, where: str) -> Clause:
    written = re.fullmatch(r"\s*(<=|>=|!=|<|>)\s*(.+?)\s*", given) if isinstance(given, str) else None
    if written is None:
        return Clause(name, "=", tuple(axes.parse_all(name, given, where)))
    relation, operand = written.groups()
    if relation == "!=":
        return Clause(name, relation, (axes.parse(name, operand, where),))
    if not isinstance(axes.find(name, where).default, int) or not operand.isdecimal():
        raise UsageError(f"{where}.{name}: '{given}' cannot be ordered. Use {relation} with a whole-number axis.")
    return Clause(name, relation, (int(operand),))
