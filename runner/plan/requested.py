"""Lists what the user named, each with the cells that would test it. The judge checks that one of them did."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from runner.config.settings import Settings
from runner.dsconfig.reader import UserConfig
from runner.plan import axes, rules
from runner.plan.axes import Point, Value
from runner.plan.cell_config import user_axes
from runner.plan.cells import Cell, Requested
from runner.plan.command import CommandTemplate
from runner.plan.matrix import Expansion, Matrix
from runner.protocol.messages import CONFIG_REFUSED


def points_by_id(points: list[Point], matrix: Matrix, template: CommandTemplate | None) -> dict[str, Point]:
    """Gives each distinct point its cell id. With a command, its custom axes multiply the points."""
    if template:
        return template.expand(points)
    return {matrix.axis_set.label(point): point for point in points}


class _NamedValue(NamedTuple):
    axis: str
    value: Value
    typed: bool  # on the command line, and not only in a sweep's file


@dataclass(frozen=True)
class RequestedFinder:
    """Works out `Plan.requested` for the planned `cells`."""

    settings: Settings
    matrix: Matrix
    expansion: Expansion
    context: rules.RuleContext
    template: CommandTemplate | None
    cells: list[Cell]
    optional_models: Collection[str]  # which need not be tested themselves, and still test the values of other axes

    def find_all(
        self, candidate_configs: Mapping[str, UserConfig], candidate_cells: Mapping[str, Mapping[str, Cell]]
    ) -> list[Requested]:
        """Lists the named cells, axis values and candidates' configs. Both arguments are keyed by stack."""
        if not self.cells:
            return []
        optional_ids = {cell.id for cell in self.cells if cell.model in self.optional_models}
        named_cells = self._cell_patterns() if self.settings.cells else self._single_cells()
        requests = [request for request in named_cells if request.name not in optional_ids]
        named_ids = {request.cells[0] for request in requests if len(request.cells) == 1}
        requests += self._axis_values(named_ids)
        if self.settings.sweep and not self.settings.cells:
            for stack, config in candidate_configs.items():
                requests.append(self._candidate_config(config, candidate_cells[stack]))
        return requests

    def _cell_patterns(self) -> Iterator[Requested]:
        ids = [cell.id for cell in self.cells]
        for pattern in dict.fromkeys(self.settings.cells):
            yield Requested(name=pattern, cells=fnmatch.filter(ids, pattern))

    def _single_cells(self) -> Iterator[Requested]:
        listed = points_by_id(self.expansion.listed, self.matrix, self.template)
        for cell_id, point in listed.items():
            if problem := rules.why_invalid(point, self.context):
                yield Requested(name=cell_id, cells=[], left_out=problem)
            else:
                yield Requested(name=cell_id, cells=[cell_id])
        if self.settings.sweep is None and not self.expansion.optional:  # each typed combination was asked for
            planned_ids = {cell.id for cell in self.cells}
            for cell_id in points_by_id(self.expansion.points, self.matrix, self.template):
                if cell_id in planned_ids and cell_id not in listed:
                    yield Requested(name=cell_id, cells=[cell_id])

    def _axis_values(self, named_ids: set[str]) -> Iterator[Requested]:
        for axis, value, typed in self._named_values():
            if axis == "model" and value in self.optional_models:
                continue
            ids = [cell.id for cell in self.cells if self._has_value(cell.axes, axis, value)]
            left_out = "" if ids else self._why_no_cell(axis, value)
            # A sweep's value that every cell has is tested if anything is.
            in_every_cell = len(ids) == len(self.cells)
            if not typed and (in_every_cell or left_out.startswith(CONFIG_REFUSED)):
                continue
            # A value that a named cell has is tested whenever that cell is. These two must also take effect.
            name = f"{axis}={value}"
            if named_ids.isdisjoint(ids) or name in ("clipping=active", "router_loss=true"):
                yield Requested(name=name, cells=ids, left_out=left_out, typed=typed)

    def _candidate_config(self, config: UserConfig, cells: Mapping[str, Cell]) -> Requested:
        """Requests a cell that runs a candidate's own config as it was saved."""
        stated = user_axes.stated_axes(config)
        required = {}
        for axis in ("zero_stage", "optimizer", "schedule"):
            if axis in stated and axis not in self.matrix.command_line_axes:
                required[axis] = stated[axis]
        ids = [cell_id for cell_id, cell in cells.items() if required.items() <= cell.axes.items()]
        if ids:
            return Requested(name=config.path.name, cells=ids)
        left_out = "The sweep replaces its values in every cell. Name the baseline's config too, with ds_config=."
        return Requested(name=config.path.name, cells=[], left_out=left_out)

    def _named_values(self) -> list[_NamedValue]:
        """Lists each value that was named. With `cells=`, only those of the cells that it matches."""
        typed_axes = dict(self.matrix.command_line_axes)
        if self.template:
            typed_axes |= self.template.custom_axes
        named_values = [_NamedValue("ds_config", name, typed=True) for name in self.matrix.configs]
        for axis, values in typed_axes.items():
            named_values += [_NamedValue(axis, value, typed=True) for value in values]
        for axis, values in self.expansion.swept.items():
            named_values += [_NamedValue(axis, value, typed=False) for value in values]
        if not self.settings.cells:
            return named_values

        points = points_by_id(self.expansion.points, self.matrix, self.template)
        matched = [points[cell_id] for pattern in self.settings.cells for cell_id in fnmatch.filter(points, pattern)]
        return [
            named for named in named_values if any(self._has_value(point, named.axis, named.value) for point in matched)
        ]

    def _has_value(self, point: Point, axis: str, value: Value) -> bool:
        if axis == "hpz" and value == "node":
            return point["hpz"] == self.context.ranks_per_node(point) and point["hpz"] != 1
        return axes.value_of(point, axis) == value

    def _why_no_cell(self, axis: str, value: Value) -> str:
        points = list(points_by_id(self.expansion.points, self.matrix, self.template).values())
        closest = next((point for point in points if self._has_value(point, axis, value)), points[0])
        example = axes.resolve(closest | {axis: value}, self.context.procs_per_node)
        if problem := rules.why_invalid(example, self.context):
            return problem
        if axis == "hpz" and value == "node":
            return "hpz=node is off where a node has one rank. Raise procs_per_node."
        return "The sweep's other settings rule it out. Check exclude=, only= and the other axes."
