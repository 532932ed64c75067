"""Everything that a command line asks for, composed once and checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner.config.composer import ConfigComposer
from runner.config.record import digest, validate
from runner.config.secrets import fit_to_show
from runner.config.settings import Settings
from runner.config.site import Site
from runner.dsconfig import reader
from runner.dsconfig.reader import UserConfig
from runner.errors import UsageError
from runner.plan import command, models, overrides, packages, planner, sides
from runner.plan.cell_config import user_axes
from runner.plan.cells import Plan
from runner.plan.command import Template
from runner.plan.dataset import data_file
from runner.plan.matrix import Matrix
from runner.plan.sides import Side

_DEFAULT_SWEEP = "smoke"
_NEEDED_BY = {"lora": ("peft",), "qlora": ("peft", "bitsandbytes")}


@dataclass(frozen=True)
class Request:
    settings: Settings
    plan: Plan
    sides: list[Side]
    default_pins: dict[str, str]  # an empty pin takes the newest version that fits the rest
    documents: list[data_file.Document]
    arguments: tuple[str, ...] = ()  # fit to be stored


def read(
    arguments: Sequence[str],
    config_dirs: Sequence[Path] = (),
    gpus: int | Callable[[Settings], int] = 0,
    needs_cells: bool = True,
) -> Request:
    """`gpus` counts those of one machine, or finds that out once the launcher and the site are known."""
    given = overrides.split(arguments)
    library = ConfigComposer(config_dirs)
    settings = _settings(given, library)
    sweep_was_named = settings.sweep is not None
    if needs_cells and _leaves_the_cells_open(settings, given):
        given.groups["sweep"] = _DEFAULT_SWEEP
        settings = _settings(given, library)
    if callable(gpus):
        gpus = gpus(settings) if planner.needs_a_count_of_gpus(settings) else 0
    asked = sides.parse(*(_side(role, settings, library) for role in (sides.BASELINE, "candidate")))
    configs, of_candidates = _configs(settings, asked)
    template = command.read(settings, {} if settings.only else settings.matrix | given.matrix)
    if template:
        configs, of_candidates = (_for_a_command(own, template) for own in (configs, of_candidates))
    matrix = _matrix(settings, given, planner.choose_device(settings, gpus), configs, template)
    if template:
        template.check(matrix.named | ({"ds_config"} if configs or of_candidates else set()))
    if needs_cells and not (matrix.named or configs or of_candidates or template):
        if settings.sweep:
            raise UsageError(f"{library.path('sweep', settings.sweep)} names no axis. Give it a matrix.")
        names = ", ".join(library.names("sweep"))
        raise UsageError(f"No sweep was named. Add +sweep=NAME (one of: {names}), or give axes with matrix.AXIS=.")
    found = {str(name): models.find(str(name), library) for name in matrix.values("model")}
    documents = data_file.read(Path(settings.data).expanduser()) if settings.data else []
    to_exercise = None if sweep_was_named else packages.may_change(asked)
    plan = planner.plan(
        settings, matrix, found, gpus, digest(documents) if documents else None, template, of_candidates, to_exercise
    )
    for model in () if template else plan.models.values():
        models.require_a_causal_lm(model, model.folder)
    adapters = {str(cell.axes["adapter"]) for cell in plan.runnable()}
    return Request(
        settings=settings.model_copy(update={"matrix": settings.matrix | given.matrix}),
        plan=plan,
        sides=asked,
        default_pins={package: "" for one in sorted(adapters) for package in _NEEDED_BY.get(one, ())}
        | sides.default_pins(settings.stack),
        documents=documents,
        arguments=(*(f"--config-dir={folder}" for folder in config_dirs), *_fit_to_store(arguments)),
    )


def _settings(given: overrides.Overrides, library: ConfigComposer) -> Settings:
    fields = library.compose("config", [*_selections(given, library), *given.for_hydra])
    for role, named in given.sides.items():
        if isinstance(in_files := fields.get(role) or {}, dict):
            fields[role] = in_files | named
    if given.command or isinstance(fields.get("command"), str):
        in_files = fields.get("command") or {}
        fields["command"] = (in_files if isinstance(in_files, dict) else {"run": in_files}) | given.command
    return validate(Settings, fields | given.text | {"sweep": given.groups.get("sweep")})


def _leaves_the_cells_open(settings: Settings, given: overrides.Overrides) -> bool:
    """Whether the command line names a candidate and nothing to run. A trial of `bisect` names one of its cells."""
    matrix = (settings.sweep, given.matrix, settings.matrix, settings.paired, settings.include, settings.only)
    own_job = (settings.command, settings.ds_config, "ds_config" in settings.baseline | settings.candidate)
    return bool(settings.candidate or settings.cells) and not any((*matrix, *own_job))


def _for_a_command(configs: dict[str, UserConfig], template: Template) -> dict[str, UserConfig]:
    """Where a config's precision is "auto", the command's own flags decide it."""
    fitted = dict(configs)
    for name, config in configs.items():
        if template.precision in user_axes.open_precisions(config):
            fitted[name] = replace(config, script_precision=template.precision)
    return fitted


def _side(role: str, settings: Settings, library: ConfigComposer) -> dict[str, Any]:
    given: dict[str, Any] = getattr(settings, role)
    if "site" not in given:
        return given
    path = library.path("site", str(given["site"]))
    own = validate(Site, library.compose("config", [f"site='{given['site']}'"])["site"], str(path))
    named = sides.on_a_site(given, role, own, settings.site)
    if not named and role != sides.BASELINE:
        raise UsageError(f"{role}.site={given['site']} sets no env and no containers.base, so it changes nothing.")
    return named


def _configs(settings: Settings, asked: list[Side]) -> tuple[dict[str, UserConfig], dict[str, UserConfig]]:
    """The bases of the cells by name, and the candidates' own by stack."""
    own = {side.name: path for side in asked if (path := side.sources.get("ds_config"))}
    bases = [*settings.ds_config, *filter(None, [own.pop(sides.BASELINE, None)])]
    if len(bases) > 1 and len(settings.ds_config) < len(bases):
        raise UsageError("ds_config= and baseline.ds_config= both name the baseline's config. Keep one.")
    return reader.read_all(bases), {stack: reader.read(Path(path).expanduser()) for stack, path in own.items()}


def _matrix(
    settings: Settings,
    given: overrides.Overrides,
    device: str,
    configs: dict[str, UserConfig],
    template: Template | None,
) -> Matrix:
    """The axes of the user's own are left to the template."""
    own = template.own_axes if template else {}
    in_files, narrowed = (
        {name: one[name] for name in one if name not in own} for one in (settings.matrix, given.matrix)
    )
    return Matrix(settings.model_copy(update={"matrix": in_files}), narrowed, device, configs)


def _fit_to_store(arguments: Sequence[str]) -> Iterator[str]:
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if key.lstrip("+") != "out":
            yield f"{key}{equals}{fit_to_show(key, value)}"


def _selections(given: overrides.Overrides, library: ConfigComposer) -> list[str]:
    selections = []
    for group, name in given.groups.items():
        library.path(group, name)
        # Placed at the top level from here, so that a sweep needs no `@package` header, which a comment can disable.
        selections.append(f"+sweep@_global_='{name}'" if group == "sweep" else f"{group}='{name}'")
    return selections
