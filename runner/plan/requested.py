"""Lists what the user named, each with the cells that would test it. The judge checks that one of them did."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from runner.config.settings import Settings
from runner.dsconfig.reader import UserConfig
from runner.plan import axes, rules
from runner.plan.axes import Value
from runner.plan.cell_config import user_axes
from runner.plan.cells import Cell, Requested
from runner.plan.command import Template
from runner.plan.covering import Point
from runner.plan.matrix import Expansion, Matrix
from runner.protocol.messages import CONFIG_REFUSED


def by_id(points: list[Point], template: Template | None) -> dict[str, Point]:
    return template.spread(points) if template else {axes.label(point): point for point in points}


@dataclass(frozen=True)
class Requests:
    settings: Settings
    matrix: Matrix
    expansion: Expansion
    setting: rules.RuleContext
    template: Template | None
    cells: list[Cell]

    def all(self) -> list[Requested]:
        single_cells = list(self._patterns() if self.settings.cells else self._single_cells())
        named_ids = {one.cells[0] for one in single_cells if len(one.cells) == 1}
        groups = [self._group(axis, value, typed) for axis, value, typed in self._values()]
        groups = [group for group in groups if group.typed or self._must_be_tested(group)]
        # A group that holds a named cell is tested whenever that cell is. Clipping must also engage.
        kept = [group for group in groups if named_ids.isdisjoint(group.cells) or group.name == "clipping=active"]
        return [*single_cells, *kept]

    def of_candidates(
        self, configs: Mapping[str, UserConfig], changed: Mapping[str, Mapping[str, Cell]]
    ) -> Iterator[Requested]:
        """A candidate's own config, as it was saved. `changed` holds the cells as each candidate runs them."""
        for stack, config in configs.items() if self.settings.sweep and not self.settings.cells else ():
            stated = user_axes.stated_axes(config)
            kept = {axis: stated[axis] for axis in ("zero_stage", "optimizer", "schedule") if axis in stated}
            kept = {axis: value for axis, value in kept.items() if axis not in self.matrix.typed}
            ids = [name for name, cell in changed[stack].items() if kept.items() <= cell.axes.items()]
            left_out = "The sweep replaces its values in every cell. Name the baseline's config too, with ds_config=."
            yield Requested(name=config.path.name, cells=ids, left_out="" if ids else left_out)

    def _single_cells(self) -> Iterator[Requested]:
        planned = {cell.id for cell in self.cells}
        listed = by_id(self.expansion.listed, self.template)
        for name, point in listed.items():
            problem = rules.why_not(point, self.setting)
            yield Requested(name=name, cells=[] if problem else [name], left_out=problem or "")
        if self.settings.sweep is None:  # the matrix was typed, so each of its valid combinations was asked for
            for name in by_id(self.expansion.points, self.template):
                if name in planned and name not in listed:
                    yield Requested(name=name, cells=[name])

    def _patterns(self) -> Iterator[Requested]:
        ids = [cell.id for cell in self.cells]
        for pattern in dict.fromkeys(self.settings.cells):
            yield Requested(name=pattern, cells=fnmatch.filter(ids, pattern))

    def _values(self) -> list[tuple[str, Value, bool]]:
        """Each axis and value that was named, and whether it was typed. `cells=` leaves only those that it matches."""
        typed = self.matrix.typed | (self.template.own_axes if self.template else {})
        values: list[tuple[str, Value, bool]] = [("ds_config", name, True) for name in self.matrix.configs]
        values += [(axis, value, True) for axis, own in typed.items() for value in own]
        values += [(axis, value, False) for axis, own in self.expansion.swept.items() for value in own]
        if not self.settings.cells:
            return values
        points = by_id(self.expansion.points, self.template)
        matched = [points[name] for pattern in self.settings.cells for name in fnmatch.filter(points, pattern)]
        return [one for one in values if any(self._has(point, one[0], one[1]) for point in matched)]

    def _must_be_tested(self, group: Requested) -> bool:
        """Of a sweep's value. One that every cell has is tested if anything is."""
        return len(group.cells) < len(self.cells) and not group.left_out.startswith(CONFIG_REFUSED)

    def _group(self, axis: str, value: Value, typed: bool) -> Requested:
        cells = [cell.id for cell in self.cells if self._has(cell.axes, axis, value)]
        left_out = "" if cells else self._why_no_cell(axis, value)
        return Requested(name=f"{axis}={value}", cells=cells, left_out=left_out, typed=typed)

    def _has(self, point: Point, axis: str, value: Value) -> bool:
        if (axis, value) == ("hpz", "node"):
            return point["hpz"] == self.setting.procs(point) and point["hpz"] != 1
        return point[axis] == value

    def _why_no_cell(self, axis: str, value: Value) -> str:
        points = list(by_id(self.expansion.points, self.template).values())
        having = [point for point in points if self._has(point, axis, value)]
        nearest = axes.settle((having or points)[0] | {axis: value}, self.setting.procs_per_node)
        if problem := rules.why_not(nearest, self.setting):
            return problem
        if (axis, value) == ("hpz", "node"):
            return "hpz=node is off where a node has one rank. Raise procs_per_node."
        return "The sweep's other settings rule it out. Check exclude=, only= and the other axes."
