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
from runner.plan import axes, conditions, covering, rules
from runner.plan.axes import Value
from runner.plan.cell_config import overlay, user_axes
from runner.plan.covering import Objection, Point

MAX_POINTS = 100_000


@dataclass(frozen=True)
class Expansion:
    points: list[Point]
    listed: list[Point]  # those that were named one by one: under only or include, and each config as it was saved
    swept: dict[str, list[Value]]  # by axis, the sweep's values that must be tested. A covering array has none
    coverage: str | None  # what the points cover, where they are not the whole product


class Matrix:
    def __init__(
        self,
        settings: Settings,
        narrowed: Mapping[str, list[str]],
        device: str,
        configs: Mapping[str, UserConfig] | None = None,
    ) -> None:
        """`narrowed` holds the command line's `matrix.*`, which replaces the sweep's values wherever they stand."""
        if "ds_config" in settings.matrix:
            raise UsageError("ds_config is not written under matrix. Move it to the top level of the sweep.")
        self.configs = configs or {}
        self._cover = settings.cover
        self._given, free = _columns(narrowed, "matrix"), _columns(settings.matrix, "matrix")
        self.typed = self._given
        self._gpus_only = {k: v for k, v in _columns(settings.on_gpus, "on_gpus").items() if k not in self._given}
        if device == "cuda":
            free |= {name: [*free.get(name, [axes.DEFAULTS[name]]), *more] for name, more in self._gpus_only.items()}
            self._gpus_only = {}
        if settings.cover and settings.paired:
            raise UsageError("A sweep with cover: cannot have paired axes. Use exclude: to rule combinations out.")
        self._factors = _factors(free | self._given, [_pairs(group) for group in settings.paired], self._given)
        self._exclusions = [_objection(exclusion, "exclude") for exclusion in settings.exclude]
        self._of_the_sweep = {name for factor in self._factors for name in factor[0]} - self._given.keys()
        self._open_to_configs = free.keys() - self._given.keys()
        first = _merge(*(factor[0] for factor in self._factors))
        extras = [first | _point(one, "include") for one in settings.include]
        self._only = bool(settings.only)
        if self._only:
            self._factors, self._given, extras = [], {}, [_point(one, "only") for one in settings.only]
        self.named = {name for row in (*extras, *(factor[0] for factor in self._factors)) for name in row}
        self._starts = {name: _start(name, config) for name, config in self.configs.items()} or {"none": axes.DEFAULTS}
        self._extras = [
            start | one
            for one in extras
            if all(one[name] in values for name, values in self._given.items())
            for start in self._starts_of(one)
        ]

    def values(self, name: str) -> list[Value]:
        in_factors = [row[name] for factor in self._factors for row in factor if name in row]
        usual = [] if self._only else in_factors or [start[name] for start in self._starts.values()]
        return _distinct([*usual, *(extra[name] for extra in self._extras)])

    def expand(self, setting: rules.RuleContext) -> Expansion:
        points, coverage = list[Point](), None
        for start in () if self._only else self._starts.values():
            own, coverage = self._covering(self._cover, setting, start) if self._cover else (self._product(start), None)
            points += own
        if not points and not self._extras:
            raise UsageError("The sweep's exclusions leave no cells. Widen the matrix, or drop them with exclude=[].")
        swept = {}
        for name in () if self._cover or self._only else sorted(self._of_the_sweep):
            kept = {point[name] for point in points}
            swept[name] = [value for value in self.values(name) if value in kept]
        listed = [self._settled(point, setting, self.named) for point in self._extras]
        if self._of_the_sweep and not self._only:
            listed += [self._as_saved(name, setting) for name in self.configs]
        return Expansion(
            [*(self._settled(one, setting, self.named) for one in points), *listed], listed, swept, coverage
        )

    def under(self, config: UserConfig, point: Point, setting: rules.RuleContext) -> Point:
        """The same point with another config, which decides whatever was not named."""
        kept = {name: point[name] for name in point if name in self.named or name not in axes.AXES}
        base = str(point["ds_config"])
        if base in self.configs and self._of_the_sweep and self._as_saved(base, setting).items() <= point.items():
            # Beside the baseline's config as it was saved stands the candidate's as it was saved.
            own = user_axes.axes_of(config).keys() - self._given.keys()
            kept = {name: value for name, value in kept.items() if name not in own}
        for axis, section in overlay.SECTIONS.items():
            if kept.get(axis) == "own" and axis not in self._given and section not in config.content:
                del kept[axis]
        return self._settled(_start(base, config) | kept, setting, kept, config)

    def _settled(
        self, point: Point, setting: rules.RuleContext, named: Collection[str], config: UserConfig | None = None
    ) -> Point:
        point = axes.settle(point, setting.procs_per_node)
        config = config or self.configs.get(str(point["ds_config"]))
        ranks = int(point["nodes"]) * setting.procs(point)
        return user_axes.fitted(point, config, named, ranks) if config else point

    def _as_saved(self, name: str, setting: rules.RuleContext) -> Point:
        """The config with none of the sweep's changes, on the first of its node counts that suits it."""
        point = dict(self._starts[name])
        for axis in self._of_the_sweep - {*user_axes.axes_of(self.configs[name]), "clipping"}:
            if point[axis] not in self.values(axis):
                point[axis] = self.values(axis)[0]
        point |= {axis: values[0] for axis, values in self._given.items() if point[axis] not in values}
        tried = [self._settled(point | {"nodes": nodes}, setting, self._given) for nodes in self.values("nodes")]
        return next((one for one in tried if rules.why_not(one, setting) is None), tried[0])

    def _factors_for(self, start: Point) -> list[list[Point]]:
        """A config's own values join those of the sweep, but not those of the command line."""
        config = self.configs.get(str(start["ds_config"]))
        own = user_axes.stated_axes(config) if config else {}
        factors = []
        for factor in self._factors:
            joining = [{name: own[name]} for name in factor[0] if name in own and name in self._open_to_configs]
            factors.append(factor + [row for row in joining if row not in factor])
        return factors

    def _starts_of(self, extra: Point) -> list[Point]:
        if (name := extra.get("ds_config")) is None:
            return list(self._starts.values())
        if name not in (starts := {"none": axes.DEFAULTS, **self._starts}):
            raise UsageError(f"No file of ds_config= is named {name}. {choose_from(name, starts)}")
        return [starts[str(name)]]

    def _product(self, start: Point) -> list[Point]:
        factors = self._factors_for(start)
        check_size(len(self._starts) * math.prod(len(factor) for factor in factors))
        product = (_merge(start, *parts) for parts in itertools.product(*factors))
        return [point for point in product if not any(excludes(point) for excludes in self._exclusions)]

    def _covering(self, cover: Cover, setting: rules.RuleContext, start: Point) -> tuple[list[Point], str]:
        values = {name: [default] for name, default in start.items()}
        values |= {name: [row[name] for row in factor] for factor in self._factors_for(start) for name in factor[0]}
        whole = [setting.procs({"procs_per_node": one}) for one in values["procs_per_node"]]
        values["hpz"] = _distinct([size for one in values["hpz"] for size in (whole if one == "node" else [one])])
        triples = []
        for group in cover.triples:
            for name in group.axes:
                axes.find(name, "cover.triples")
            where = {name: axes.parse(name, value, "cover.triples.where") for name, value in group.where.items()}
            triples.append(covering.Triples(tuple(group.axes), where))
        counts = {name: len(own) for name, own in values.items() if len(own) > 1}
        chosen = [
            *itertools.combinations(counts, 2),
            *(one for group in triples for one in itertools.combinations(group.axes, 3)),
        ]
        check_size(sum(math.prod(counts.get(name, 1) for name in names) for names in chosen), "combinations to cover")
        objections: list[Objection] = [functools.partial(rule, setting=setting) for rule in rules.RULES]
        apart = [_objection(one, "cover.apart") for one in cover.apart]
        found = covering.cover(values, triples, objections + self._exclusions, apart)

        among = "; ".join(
            listing(group.axes) + "".join(f", with {name}={value}" for name, value in group.where.items())
            for group in triples
        )
        said = f"The cells hold all {found.pairs:,} valid pairs of values"
        said += f", and all {found.triples:,} valid triples among: {among}." if found.triples else "."
        if self._gpus_only:
            added = listing(f"{name}={','.join(map(str, more))}" for name, more in self._gpus_only.items())
            said += f" On GPUs the sweep also has {added}."
        # Where nothing is valid, one point still goes on, to be skipped with its reason.
        return found.points or [{name: own[0] for name, own in values.items()}], said


def check_size(size: int, what: str = "points") -> None:
    if size > MAX_POINTS:
        raise UsageError(f"The matrix has {size:,} {what}, above the limit of {MAX_POINTS:,}. Narrow the sweep.")


def _start(name: str, config: UserConfig) -> Point:
    return axes.DEFAULTS | user_axes.axes_of(config) | {"ds_config": name}


def _point(given: Mapping[str, Any], where: str) -> Point:
    return {name: axes.parse(name, value, where) for name, value in given.items()}


def _columns(given: Mapping[str, Any], where: str) -> dict[str, list[Value]]:
    return {name: _distinct(axes.parse_all(name, values, where)) for name, values in given.items()}


def _objection(condition: Mapping[str, Any], where: str) -> Objection:
    return functools.partial(conditions.holds, conditions.parse(condition, where))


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
