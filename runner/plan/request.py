"""Reads a command line into a checked request: settings, stacks and a plan. This is the package's entry point."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner.config.composer import SHIPPED_CONFIG_DIR, ConfigComposer
from runner.config.record import digest, validate
from runner.config.secrets import mask_override
from runner.config.settings import Settings
from runner.config.site import Site
from runner.dsconfig import reader
from runner.dsconfig.reader import UserConfig
from runner.dsconfig.schema import ConfigSchema
from runner.errors import UsageError
from runner.plan import (
    axes,
    command,
    command_launchers,
    devices,
    models,
    options,
    overrides,
    packages,
    planner,
    schema_cells,
    sides,
)
from runner.plan.cell_config import user_axes
from runner.plan.cells import Plan
from runner.plan.command import CommandTemplate
from runner.plan.dataset import data_file
from runner.plan.matrix import Matrix
from runner.plan.models import Model
from runner.plan.sides import Side
from runner.protocol import templates

_UNSET = "unset"  # in place of an axis's values, it leaves the axis out
_DEFAULT_SWEEP = "smoke"
ADDED_ON_DEMAND = ("peft", "bitsandbytes", "trl")  # to the stacks, when a cell runs them


@dataclass(frozen=True)
class RunRequest:
    """Everything that a command line asks for.

    Attributes:
        settings: The settings from the config files and the command line.
        plan: The cells to run.
        sides: What was asked of the baseline, and then of each candidate.
        default_pins: The versions for packages that no side pins. An empty pin takes the newest that fits the rest.
        documents: The user's own text from `data=`, or none.
        arguments: The command line without its secrets and without `out=`, safe to store.
    """

    settings: Settings
    plan: Plan
    sides: list[Side]
    default_pins: dict[str, str]
    documents: list[data_file.Document]
    arguments: tuple[str, ...] = ()


def read(
    arguments: Sequence[str],
    config_dirs: Sequence[Path] = (),
    gpus: int | Callable[[Settings], int] = 0,
    needs_cells: bool = True,
    *,
    may_fetch: bool = False,
    model_types: Sequence[str] | None = None,
    schemas: Sequence[ConfigSchema] | None = None,
) -> RunRequest:
    """Composes the settings for a command line, and plans its cells.

    Args:
        arguments: The KEY=VALUE overrides.
        config_dirs: The user's folders of config files.
        gpus: The number of GPUs in one machine, or a function that counts them once the launcher and site are known.
        needs_cells: False for a verb that does not need the user to name any cells.
        may_fetch: Whether a pretrained model's config may be fetched from the hub, which makes the plan final.
        model_types: What `tiny:all` stands for. Until they are known, the plan has a model of that name.
        schemas: Those of the stacks' DeepSpeed, for `from_schema`. Until they are known, one plain cell stands in.

    Raises:
        UsageError: An argument, or a file that one names, is invalid. The message says what to do.
    """
    parsed = overrides.split(arguments)
    composer = ConfigComposer(config_dirs)
    settings = _compose_settings(parsed, composer)
    sweep_was_named = settings.sweep is not None
    if needs_cells and _needs_default_sweep(settings, parsed):
        parsed.groups["sweep"] = _DEFAULT_SWEEP
        settings = _compose_settings(parsed, composer)
    if callable(gpus):
        gpus = gpus(settings) if devices.needs_gpu_count(settings) else 0
    device = devices.choose_device(settings, gpus)
    if device == "cuda":
        composer.on_gpus = True
        settings = _compose_settings(parsed, composer)
    steps_are_set = "steps" in composer.keys_of_sweeps or any(text.startswith("++steps=") for text in parsed.for_hydra)
    settings, every_type = _with_every_type(settings, parsed, model_types)
    if settings.from_schema:
        settings = schema_cells.added_to(settings, schemas)
    named_matrix = {} if settings.only else settings.matrix | parsed.matrix

    all_sides = sides.parse(_side_keys(sides.BASELINE, settings, composer), _side_keys("candidate", settings, composer))
    settings = _with_the_commands_own_config(settings, named_matrix)
    configs, candidate_configs = _read_ds_configs(settings, all_sides)
    template = command.read(settings, named_matrix, configs.values(), steps_are_set)
    if template:
        configs = _with_script_precision(configs, template)
        candidate_configs = _with_script_precision(candidate_configs, template)

    matrix = _build_matrix(settings, parsed, device, configs, template)
    named_axes = matrix.named_axes | matrix.optional_axes
    if configs or candidate_configs:
        named_axes.add("ds_config")
    if template:
        template.require_effective(named_axes)
    elif needs_cells and not named_axes:
        raise _no_cells_error(settings, composer)

    names = [str(name) for name in matrix.values("model")]
    if models.EVERY_TYPE in names and model_types is not None:
        raise UsageError(f"{models.EVERY_TYPE} stands for many models. Name it only under matrix.model.")
    models_by_name = {
        name: every_type.get(name) or models.find(name, composer, settings.trust_remote_code, may_fetch)
        for name in names
    }
    from_a_shipped_sweep = settings.sweep and composer.path("sweep", settings.sweep).is_relative_to(SHIPPED_CONFIG_DIR)
    optional_models = {
        name
        for name, model in models_by_name.items()
        if name in every_type or (from_a_shipped_sweep and model.shrink and not _is_typed(name, arguments))
    }
    documents = data_file.read(Path(settings.data).expanduser()) if settings.data else []
    plan = planner.plan(
        settings,
        matrix,
        models_by_name,
        gpus,
        data_digest=digest(documents) if documents else None,
        template=template,
        candidate_configs=candidate_configs,
        packages_to_test=None if sweep_was_named else {*packages.may_change(all_sides), *settings.also_test},
        optional_models=set() if settings.cells else optional_models,
        has_a_candidate=len(all_sides) > 1,
    )
    return RunRequest(
        settings=settings.model_copy(update={"matrix": settings.matrix | parsed.matrix}),
        plan=plan,
        sides=all_sides,
        default_pins=_default_pins(settings, plan),
        documents=documents,
        arguments=_storable_arguments(arguments, config_dirs),
    )


def _compose_settings(parsed: overrides.Overrides, composer: ConfigComposer) -> Settings:
    fields = composer.compose("config", [*_group_overrides(parsed, composer), *parsed.for_hydra])
    if isinstance(fields.get("matrix"), dict):
        named = options.with_dotted_names(fields["matrix"])
        fields["matrix"] = {axis: values for axis, values in named.items() if values != _UNSET}
    for role, side_keys in parsed.sides.items():
        from_files = fields.get(role) or {}
        if isinstance(from_files, dict):
            fields[role] = from_files | side_keys
    if parsed.command or parsed.series or isinstance(fields.get("command"), str):
        from_files = fields.get("command") or {}
        if not isinstance(from_files, dict):
            from_files = {"run": from_files}
        fields["command"] = from_files | parsed.command
        if parsed.series:
            fields["command"]["series"] = (from_files.get("series") or {}) | parsed.series
    return validate(Settings, fields | parsed.text | {"sweep": parsed.groups.get("sweep")})


def _with_every_type(
    settings: Settings, parsed: overrides.Overrides, model_types: Sequence[str] | None
) -> tuple[Settings, dict[str, Model]]:
    """Replaces `tiny:all` in the settings and in `parsed`. Also returns the models that took its place, by name."""
    named = parsed.matrix.get("model") or settings.matrix.get("model")
    named = named if isinstance(named, list) else [named]
    if models.EVERY_TYPE not in named:
        return settings, {}
    if model_types is None:  # `cells=` may name any of them
        return settings.model_copy(update={"cells": []}), {}
    others = [name for name in named if name != models.EVERY_TYPE]
    every_type = {f"{axes.SHRUNK}{name}": models.of_type(name) for name in model_types}
    every_type = {name: model for name, model in every_type.items() if name not in others}
    if "model" in parsed.matrix:
        parsed.matrix["model"] = [*others, *every_type]
        return settings, every_type
    return settings.model_copy(update={"matrix": settings.matrix | {"model": [*others, *every_type]}}), every_type


def _is_typed(model: str, arguments: Sequence[str]) -> bool:
    """Tells whether any argument names the model, be it `matrix.model=`, `only=` or another."""
    return any(re.search(rf"{re.escape(model)}(?![\w-])", argument) for argument in arguments)


def _needs_default_sweep(settings: Settings, parsed: overrides.Overrides) -> bool:
    """Tells whether the command line names a candidate, but nothing to run.

    `cells=` counts as a candidate, since that is how a trial of `bisect` names a cell of the default sweep.
    """
    has_entries = any((settings.paired, settings.include, settings.optional, settings.only, settings.from_schema))
    has_matrix = has_entries or any((settings.sweep, parsed.matrix, settings.matrix))
    has_ds_config = bool(settings.ds_config) or "ds_config" in settings.baseline or "ds_config" in settings.candidate
    if has_matrix or has_ds_config or settings.command:
        return False
    return bool(settings.candidate or settings.cells)


def _no_cells_error(settings: Settings, composer: ConfigComposer) -> UsageError:
    if settings.sweep:
        return UsageError(f"{composer.path('sweep', settings.sweep)} names no axis. Give it a matrix.")
    names = ", ".join(composer.names("sweep"))
    return UsageError(f"No sweep was named. Add +sweep=NAME (one of: {names}), or give axes with matrix.AXIS=.")


def _with_the_commands_own_config(settings: Settings, named_matrix: dict[str, Any]) -> Settings:
    """Takes the YAML of `accelerate launch` as `ds_config=`, where an axis could reach the job in no other way."""
    has_a_config = settings.ds_config or "ds_config" in settings.baseline
    if settings.command is None or has_a_config or not any(map(command.sets_the_ds_config, named_matrix)):
        return settings
    path = command_launchers.named_accelerate_config(settings.command)
    if path is None or "ds_config" in templates.names(settings.command.run):
        return settings
    return settings.model_copy(update={"ds_config": [path]})


def _with_script_precision(configs: dict[str, UserConfig], template: CommandTemplate) -> dict[str, UserConfig]:
    """Lets the command's own flags decide the precision of each config that leaves it at "auto"."""
    updated = dict(configs)
    for name, config in configs.items():
        if template.precision in user_axes.auto_precisions(config):
            updated[name] = replace(config, script_precision=template.precision)
    return updated


def _side_keys(role: str, settings: Settings, composer: ConfigComposer) -> dict[str, Any]:
    """Returns the keys under `baseline` or `candidate`, with a `site` replaced by what that site changes."""
    side_keys: dict[str, Any] = getattr(settings, role)
    if "site" not in side_keys:
        return side_keys
    site_name = side_keys["site"]
    path = composer.path("site", str(site_name))
    side_site = validate(Site, composer.compose("config", [f"site='{site_name}'"])["site"], str(path))
    expanded = sides.expand_site(side_keys, role, side_site, settings.site)
    if not expanded and role != sides.BASELINE:
        raise UsageError(f"{role}.site={site_name} sets no env and no containers.base, so it changes nothing.")
    return expanded


def _read_ds_configs(settings: Settings, all_sides: list[Side]) -> tuple[dict[str, UserConfig], dict[str, UserConfig]]:
    """Returns the configs that the cells are based on, by name, and the candidates' own configs, by stack."""
    side_paths = {side.name: side.sources["ds_config"] for side in all_sides if side.sources.get("ds_config")}
    base_paths = list(settings.ds_config)
    if sides.BASELINE in side_paths:
        if base_paths:
            raise UsageError("ds_config= and baseline.ds_config= both name the baseline's config. Keep one.")
        base_paths.append(side_paths.pop(sides.BASELINE))
    configs = reader.read_all(base_paths)
    candidate_configs = {stack: reader.read(Path(path).expanduser()) for stack, path in side_paths.items()}
    return configs, candidate_configs


def _build_matrix(
    settings: Settings,
    parsed: overrides.Overrides,
    device: str,
    configs: dict[str, UserConfig],
    template: CommandTemplate | None,
) -> Matrix:
    """Builds the matrix of the built-in axes. The template expands a command's custom axes."""
    custom_axes = template.custom_axes if template else {}
    from_files = {name: values for name, values in settings.matrix.items() if name not in custom_axes}
    from_command_line = {name: values for name, values in parsed.matrix.items() if name not in custom_axes}
    return Matrix(axes.BUILT_IN, settings.model_copy(update={"matrix": from_files}), from_command_line, device, configs)


def _default_pins(settings: Settings, plan: Plan) -> dict[str, str]:
    pins = {}
    for package in ADDED_ON_DEMAND:
        if any(packages.USAGE[package].holds(cell.axes) for cell in plan.runnable()):
            pins[package] = ""
    return pins | sides.default_pins(settings.stack)


def _storable_arguments(arguments: Sequence[str], config_dirs: Sequence[Path]) -> tuple[str, ...]:
    storable = [f"--config-dir={folder}" for folder in config_dirs]
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if key.lstrip("+") != "out":
            storable.append(f"{key}{equals}{mask_override(key, value)}")
    return tuple(storable)


def _group_overrides(parsed: overrides.Overrides, composer: ConfigComposer) -> list[str]:
    """Returns Hydra's overrides for the chosen sweep, stack, launcher and site."""
    selections = []
    for group, name in parsed.groups.items():
        composer.path(group, name)  # raises if there is no such file
        if group == "sweep":
            # With `@_global_` here, a sweep's file needs no `@package` header, which a comment can disable.
            selections.append(f"+sweep@_global_='{name}'")
        else:
            selections.append(f"{group}='{name}'")
    return selections
