"""Expands a sweep's axes, pairs, exclusions and extra cells into points."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from runner.config.settings import Cover, Settings
from runner.dsconfig.reader import UserConfig
from runner.errors import UsageError, choose_from
from runner.formatting import listing
from runner.plan import axes, conditions, covering, options, rules
from runner.plan.axes import AxisSet, Point, Value
from runner.plan.cell_config import overlay, user_axes
from runner.plan.covering import Constraint
from runner.plan.factors import Factor, build_factors, factor_axes, merge, parse_paired

MAX_POINTS = 100_000


@dataclass(frozen=True)
class Expansion:
    """The points of a matrix, valid or not.

    Attributes:
        points: All of them.
        listed: Those that were named singly: under `only` or `include`, and each config as it was saved.
        swept: By axis, the sweep's values that must be tested. A covering array has none.
        coverage: A sentence on what the points cover, if they are not the whole product.
        optional: Those that only the sweep's `optional` has.
    """

    points: list[Point]
    listed: list[Point]
    swept: dict[str, list[Value]]
    coverage: str | None
    optional: list[Point]


class Matrix:
    """The axes that a run varies, from its sweep, its command line and its DeepSpeed configs.

    A point starts from a base point: the defaults, or the axes of one of the user's configs. The sweep's values
    replace the base's, and the command line's replace the sweep's.

    Attributes:
        axis_set: The axes that it may set.
        configs: The user's DeepSpeed configs, by name.
        command_line_axes: The values of each `matrix.AXIS=` on the command line.
        named_axes: The axes that the sweep or the command line sets.
        optional_axes: Those that an entry of the sweep's `optional` sets, for its own points alone.
    """

    def __init__(
        self,
        axis_set: AxisSet,
        settings: Settings,
        command_line_axes: Mapping[str, list[str]],
        device: str,
        configs: Mapping[str, UserConfig] | None = None,
    ) -> None:
        if "ds_config" in settings.matrix:
            raise UsageError("ds_config is not written under matrix. Move it to the top level of the sweep.")
        self.axis_set = axis_set
        self.configs = configs or {}
        self.command_line_axes = _parse_axes(self.axis_set, command_line_axes, "matrix")
        self._overrides = self.command_line_axes  # emptied under `only`, which the command line does not narrow
        self._cover = settings.cover
        self._has_only = bool(settings.only)

        unpaired, self._omitted_gpu_values = self._unpaired_axes(settings, device)
        if settings.cover and settings.paired:
            raise UsageError("A sweep with cover: cannot have paired axes. Use exclude: to rule combinations out.")
        paired = [parse_paired(self.axis_set, group) for group in settings.paired]
        self._factors = build_factors(self.axis_set, unpaired | self._overrides, paired, self._overrides)
        self._exclusions = [_parse_constraint(self.axis_set, exclusion, "exclude") for exclusion in settings.exclude]
        self._sweep_axes = factor_axes(self._factors) - self._overrides.keys()
        self._unpaired_sweep_axes = unpaired.keys() - self._overrides.keys()

        first_point = merge(*(factor[0] for factor in self._factors))
        entries = [first_point | _parse_point(self.axis_set, entry, "include") for entry in settings.include]
        if self._has_only:
            self._factors = []
            self._overrides = {}
            entries = [_parse_point(self.axis_set, entry, "only") for entry in settings.only]
        optional_entries = [] if self._has_only else self._optional_entries(settings.optional)
        self._has_a_product = bool(self._sweep_axes or not optional_entries)
        self.named_axes = factor_axes(self._factors).union(*entries)
        self.optional_axes = set[str]().union(*optional_entries)

        self._base_points = {name: _base_point(self.axis_set, name, config) for name, config in self.configs.items()}
        if not self._base_points:
            self._base_points = {"none": self.axis_set.defaults}
        self._extra_points = self._complete_entries(entries)
        self._optional = [
            (point, entry.keys()) for entry in optional_entries for point in self._complete_entries([entry])
        ]

    def values(self, name: str) -> list[Value]:
        """Lists the distinct values that an axis takes."""
        values: list[Value] = []
        for factor in self._factors:
            values += [row[name] for row in factor if name in row]
        if not values and not self._has_only:
            values = [axes.value_of(base, name) for base in self._base_points.values()]
        values += [axes.value_of(point, name) for point in self._extra_points]
        values += [axes.value_of(point, name) for point, _ in self._optional]
        return _distinct(values)

    def expand(self, context: rules.RuleContext) -> Expansion:
        """Lists the points. Raises UsageError if there are none, or too many."""
        points, coverage = self._generate_points(context)
        optional = [self._resolve(point, context, {*self._overrides, *named}) for point, named in self._optional]
        optional = [point for point in optional if not any(excludes(point) for excludes in self._exclusions)]
        if not points and not self._extra_points and not optional:
            raise UsageError("The sweep's exclusions leave no cells. Widen the matrix, or drop them with exclude=[].")
        listed = [self._resolve(point, context, self.named_axes) for point in self._extra_points]
        if self._sweep_axes and not self._has_only:
            listed += [self._saved_config_point(name, context) for name in self.configs]
        resolved = [self._resolve(point, context, self.named_axes) for point in points]
        optional = [point for point in optional if point not in resolved and point not in listed]
        return Expansion([*resolved, *listed, *optional], listed, self._swept_values(points), coverage, optional)

    def with_config(self, config: UserConfig, point: Point, context: rules.RuleContext) -> Point:
        """Moves a point to a candidate's config, which then decides each axis that the user did not name."""
        kept = {name: value for name, value in point.items() if name in self.named_axes or name not in self.axis_set}
        if base := self._base_points.get(str(point["ds_config"])):  # what an optional entry has set stays too
            kept |= {name: point[name] for name in self.optional_axes & base.keys() if point[name] != base[name]}
        if self._is_saved_config_point(point, context):
            # The baseline's config as it was saved is compared with the candidate's as it was saved.
            for name in user_axes.from_config(config):
                if name not in self._overrides:
                    kept.pop(name, None)
        for axis, section in overlay.SECTIONS.items():
            if kept.get(axis) == "own" and axis not in self._overrides and section not in config.content:
                del kept[axis]
        base = _base_point(self.axis_set, str(point["ds_config"]), config)
        return self._resolve(base | kept, context, kept, config)

    def _unpaired_axes(self, settings: Settings, device: str) -> tuple[dict[str, list[Value]], dict[str, list[Value]]]:
        """Returns the values under the sweep's `matrix`, and those under `on_gpus` that this device leaves out."""
        unpaired = _parse_axes(self.axis_set, settings.matrix, "matrix")
        on_gpus = _parse_axes(self.axis_set, settings.on_gpus, "on_gpus")
        gpu_values = {name: values for name, values in on_gpus.items() if name not in self._overrides}
        if device != "cuda":
            return unpaired, gpu_values
        for name, values in gpu_values.items():
            unpaired[name] = unpaired.get(name, [axes.value_of(self.axis_set.defaults, name)]) + values
        return unpaired, {}

    def _optional_entries(self, optional: Mapping[str, list[dict[str, Any]]]) -> list[Point]:
        """Each item is a small matrix of its own. It takes the command line's values for the axes that it lacks."""
        entries: list[Point] = []
        for name, items in optional.items():
            for item in items:
                values = self._overrides | _parse_axes(self.axis_set, item, f"optional.{name}")
                check_size(len(entries) + math.prod(map(len, values.values())))
                entries += [dict(zip(values, row, strict=True)) for row in itertools.product(*values.values())]
        return entries

    def _complete_entries(self, entries: list[Point]) -> list[Point]:
        """Turns each entry of `include` or `only` that the command line allows into a point for each base."""
        points = []
        for entry in entries:
            if all(entry[name] in values for name, values in self._overrides.items()):
                points += [base | entry for base in self._base_points_for(entry)]
        return points

    def _base_points_for(self, entry: Point) -> list[Point]:
        name = entry.get("ds_config")
        if name is None:
            return list(self._base_points.values())
        bases = {"none": self.axis_set.defaults, **self._base_points}
        if name not in bases:
            raise UsageError(f"No file of ds_config= is named {name}. {choose_from(name, bases)}")
        return [bases[str(name)]]

    def _generate_points(self, context: rules.RuleContext) -> tuple[list[Point], str | None]:
        if self._has_only or not self._has_a_product:
            return [], None
        points = []
        coverage = None
        for base in self._base_points.values():
            if self._cover:
                covering_points, coverage = self._covering_array(self._cover, context, base)
                points += covering_points
            else:
                points += self._product(base)
        return points, coverage

    def _swept_values(self, points: list[Point]) -> dict[str, list[Value]]:
        if self._cover or self._has_only:
            return {}
        swept = {}
        for name in sorted(self._sweep_axes):
            not_excluded = {axes.value_of(point, name) for point in points}
            swept[name] = [value for value in self.values(name) if value in not_excluded]
        return swept

    def _resolve(
        self, point: Point, context: rules.RuleContext, named_axes: Collection[str], config: UserConfig | None = None
    ) -> Point:
        point = axes.resolve(point, context.procs_per_node)
        config = config or self.configs.get(str(point["ds_config"]))
        if config is None:
            return point
        return user_axes.adjust_unnamed_axes(point, config, named_axes, context.world_size(point))

    def _saved_config_point(self, name: str, context: rules.RuleContext) -> Point:
        """Returns the point of a config with none of the sweep's changes, on the first node count that is valid."""
        point = dict(self._base_points[name])
        set_by_config = {*user_axes.from_config(self.configs[name]), "clipping"}
        for axis in self._sweep_axes - set_by_config:
            if axes.value_of(point, axis) not in self.values(axis) and not options.is_option(axis):
                point[axis] = self.values(axis)[0]
        for axis, values in self._overrides.items():
            if axes.value_of(point, axis) not in values:
                point[axis] = values[0]
        choices = [self._resolve(point | {"nodes": nodes}, context, self._overrides) for nodes in self.values("nodes")]
        for choice in choices:
            if rules.why_invalid(choice, context) is None:
                return choice
        return choices[0]

    def _is_saved_config_point(self, point: Point, context: rules.RuleContext) -> bool:
        name = str(point["ds_config"])
        if name not in self.configs or not self._sweep_axes:
            return False
        return self._saved_config_point(name, context).items() <= point.items()

    def _factors_for(self, base: Point) -> list[Factor]:
        """Adds a config's own values to the sweep's, but not to the command line's."""
        config = self.configs.get(str(base["ds_config"]))
        stated = user_axes.stated_axes(config) if config else {}
        factors = []
        for factor in self._factors:
            config_rows = [
                {name: stated[name]} for name in factor[0] if name in stated and name in self._unpaired_sweep_axes
            ]
            factors.append(factor + [row for row in config_rows if row not in factor])
        return factors

    def _product(self, base: Point) -> list[Point]:
        factors = self._factors_for(base)
        check_size(len(self._base_points) * math.prod(len(factor) for factor in factors))
        product = (merge(base, *rows) for rows in itertools.product(*factors))
        return [point for point in product if not any(excludes(point) for excludes in self._exclusions)]

    def _covering_array(self, cover: Cover, context: rules.RuleContext, base: Point) -> tuple[list[Point], str]:
        values = self._values_to_cover(base, context)
        triples = _parse_triples(self.axis_set, cover)
        check_size(_count_combinations(values, triples), "combinations to cover")
        rule_constraints: list[Constraint] = [functools.partial(rule, context=context) for rule in rules.RULES]
        soft_constraints = [_parse_constraint(self.axis_set, condition, "cover.apart") for condition in cover.apart]
        defaults = {name: axes.value_of(self.axis_set.defaults, name) for name in values}
        array = covering.cover(values, defaults, triples, rule_constraints + self._exclusions, soft_constraints)
        points = array.points
        if not points:  # keep one invalid point, so that the plan skips it and gives the reason
            points = [{name: axis_values[0] for name, axis_values in values.items()}]
        return points, self._describe_coverage(array, triples)

    def _values_to_cover(self, base: Point, context: rules.RuleContext) -> dict[str, list[Value]]:
        values = {name: [value] for name, value in base.items()}
        for factor in self._factors_for(base):
            for name in factor[0]:
                values[name] = [row[name] for row in factor]
        hpz_sizes: list[Value] = []
        for hpz in values["hpz"]:
            if hpz == "node":
                hpz_sizes += [
                    axes.ranks_per_node({"procs_per_node": procs}, context.procs_per_node)
                    for procs in values["procs_per_node"]
                ]
            else:
                hpz_sizes.append(hpz)
        values["hpz"] = _distinct(hpz_sizes)
        return values

    def _describe_coverage(self, array: covering.Covering, triples: list[covering.Triples]) -> str:
        text = f"The cells hold all {array.pairs:,} valid pairs of values"
        if array.triples:
            groups = "; ".join(_describe_triples(group) for group in triples)
            text += f", and all {array.triples:,} valid triples among: {groups}"
        text += "."
        if self._omitted_gpu_values:
            omitted = [f"{name}={','.join(map(str, values))}" for name, values in self._omitted_gpu_values.items()]
            text += f" On GPUs the sweep also has {listing(omitted)}."
        return text


def check_size(size: int, what: str = "points") -> None:
    """Raises UsageError for a matrix that is too large to plan."""
    if size > MAX_POINTS:
        raise UsageError(f"The matrix has {size:,} {what}, above the limit of {MAX_POINTS:,}. Narrow the sweep.")


def _base_point(axis_set: AxisSet, name: str, config: UserConfig) -> Point:
    return axis_set.defaults | user_axes.from_config(config) | {"ds_config": name}


def _parse_point(axis_set: AxisSet, raw: Mapping[str, Any], where: str) -> Point:
    return {name: axis_set.parse(name, value, where) for name, value in options.with_dotted_names(raw).items()}


def _parse_axes(axis_set: AxisSet, raw: Mapping[str, Any], where: str) -> dict[str, list[Value]]:
    named = options.with_dotted_names(raw)
    return {name: _distinct(axis_set.parse_all(name, values, where)) for name, values in named.items()}


def _parse_constraint(axis_set: AxisSet, condition: Mapping[str, Any], where: str) -> Constraint:
    return functools.partial(conditions.holds, conditions.parse(condition, where, axis_set))


def _parse_triples(axis_set: AxisSet, cover: Cover) -> list[covering.Triples]:
    triples = []
    for group in cover.triples:
        for name in group.axes:
            axis_set.find(name, "cover.triples")  # raises for an unknown axis
        triples.append(covering.Triples(tuple(group.axes), _parse_point(axis_set, group.where, "cover.triples.where")))
    return triples


def _count_combinations(values: Mapping[str, list[Value]], triples: list[covering.Triples]) -> int:
    varied_axes = [name for name in values if len(values[name]) > 1]
    axis_groups: list[tuple[str, ...]] = list(itertools.combinations(varied_axes, 2))
    for group in triples:
        axis_groups += itertools.combinations(group.axes, 3)
    return sum(math.prod(len(values[name]) for name in names) for names in axis_groups)


def _describe_triples(group: covering.Triples) -> str:
    return listing(group.axes) + "".join(f", with {name}={value}" for name, value in group.where.items())


def _distinct(values: list[Value]) -> list[Value]:
    return list(dict.fromkeys(values))
