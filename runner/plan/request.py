"""Everything that a command line asks for, composed once and checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.errors import UsageError
from runner.plan import matrix, models, overrides, planner, sides
from runner.plan.cells import Plan
from runner.plan.library import Library
from runner.plan.record import validate
from runner.plan.settings import Settings
from runner.plan.sides import Side


@dataclass(frozen=True)
class Request:
    settings: Settings
    plan: Plan
    sides: list[Side]
    default_pins: dict[str, str]


def read(
    arguments: Sequence[str], config_dirs: Sequence[Path] = (), gpus: int = 0, needs_cells: bool = True
) -> Request:
    given = overrides.split(arguments)
    library = Library(config_dirs)
    fields = library.compose("config", [*_selections(given, library), *given.for_hydra])
    for role, named in given.sides.items():
        if isinstance(fields.get(role), dict):
            fields[role] |= named
    settings = validate(Settings, fields | given.paths | {"sweep": given.groups.get("sweep")})

    points = matrix.expand(settings, given.matrix)
    if needs_cells and settings.sweep is None and not (given.matrix or settings.matrix):
        names = ", ".join(library.names("sweep"))
        raise UsageError(f"No sweep was named. Add +sweep=NAME (one of: {names}), or give axes with matrix.AXIS=.")
    found = {name: models.find(name, library) for name in dict.fromkeys(str(point["model"]) for point in points)}
    return Request(
        settings=settings.model_copy(update={"matrix": settings.matrix | given.matrix}),
        plan=planner.plan(settings, points, found, gpus),
        sides=sides.parse(settings.baseline, settings.candidate),
        default_pins=sides.default_pins(settings.stack),
    )


def _selections(given: overrides.Overrides, library: Library) -> list[str]:
    selections = []
    for group, name in given.groups.items():
        library.path(group, name)
        # Placed at the top level from here, so that a sweep needs no `@package` header, which a comment can disable.
        selections.append(f"+sweep@_global_='{name}'" if group == "sweep" else f"{group}='{name}'")
    return selections
