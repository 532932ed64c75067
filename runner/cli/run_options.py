"""From a verb's command line to what it asks for, and where."""

from __future__ import annotations

import argparse
import itertools
import time
from pathlib import Path

from runner.cli.console import say
from runner.config.settings import Settings
from runner.dsconfig import keys
from runner.dsconfig.schema import ConfigSchema
from runner.errors import UsageError, nearest
from runner.launch.interface import Launcher, Remote
from runner.launch.registry import LAUNCHERS
from runner.plan import models
from runner.plan import options as library_options
from runner.plan import request as requests
from runner.plan.request import RunRequest
from runner.protocol.model_tasks import TASKS
from runner.scheduler import pending
from runner.stacks import prepare, queries, specs
from runner.stacks.images.provider import Images
from runner.stacks.specs import StackSpec
from runner.store.folder import RunFolder


def read(options: argparse.Namespace, needs_cells: bool = True, may_fetch: bool = False) -> RunRequest:
    """Composes and checks the request, and prints the plan's warnings. It builds the stacks if it must ask them."""
    folders = [folder.expanduser() for folder in options.config_dir]
    arguments = (options.overrides, folders, lambda settings: launcher(settings).gpus(), needs_cells)
    request = requests.read(*arguments, may_fetch=may_fetch)
    if needs_cells:
        types = _model_types(request) if models.EVERY_TYPE in request.plan.models else None
        unfamiliar = _unfamiliar_keys(request)
        schemas = _schemas(request) if request.settings.from_schema or unfamiliar else None
        if schemas:
            _require_keys(unfamiliar, schemas)
        if types is not None or request.settings.from_schema:
            request = requests.read(*arguments, may_fetch=may_fetch, model_types=types, schemas=schemas)
    for warning in request.plan.warnings:
        say(f"warning: {warning}")
    return request


def as_typed(options: argparse.Namespace) -> list[str]:
    """The arguments with which another process runs the same job."""
    return [*(f"--config-dir={config_dir}" for config_dir in options.config_dir), *options.overrides]


def require_cells(request: RunRequest) -> None:
    """Raises `UsageError` if the plan has left out every cell."""
    if not request.plan.cells:
        raise UsageError(f"No cell of this matrix can run. {request.plan.skipped[0].reason}")


def _model_types(request: RunRequest) -> list[str]:
    """Those that any stack has for any of the plan's tasks."""
    tasks = {cell.task for cell in request.plan.cells}
    auto_classes = [name for task, names in TASKS.items() if tasks & {task, "auto"} for name in names]
    site_images = images(request)
    prepared = prepare.from_pins(stacks(request), request.default_pins, True, say, site_images)
    found = [queries.model_types(ready.environment, auto_classes, site_images) for ready in prepared]
    return sorted(set[str]().union(*found))


def _schemas(request: RunRequest) -> list[ConfigSchema]:
    """The baseline's, and then each candidate's."""
    site_images = images(request)
    prepared = prepare.from_pins(stacks(request), request.default_pins, True, say, site_images)
    return [queries.config_schema(ready.environment, site_images) for ready in prepared]


def _unfamiliar_keys(request: RunRequest) -> set[str]:
    """The keys of `matrix.ds.*` that may be misspelt. Any other is checked only when its cell runs."""
    named = {key for cell in request.plan.cells if not cell.optional for key in library_options.of(cell.axes, "ds")}
    return {
        key
        for key in named
        if not key.startswith(("optimizer.params", "scheduler.params")) and keys.get(keys.KNOWN, key) is None
    }


def _require_keys(named: set[str], schemas: list[ConfigSchema]) -> None:
    known = set[str]().union(*(schema.names() for schema in schemas))
    for key in sorted(named):
        if not any(f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.") for name in known):
            similar = nearest(key, sorted(known))
            hint = f"Did you mean matrix.ds.{similar}?" if similar else "Check its section."
            raise UsageError(f"matrix.ds.{key}: no stack's DeepSpeed has that key. {hint}")


def launcher(settings: Settings) -> Launcher:
    """The launcher that `launcher=` names, for the site."""
    return LAUNCHERS[settings.launcher.name](settings.site)


def stacks(request: RunRequest) -> list[StackSpec]:
    """What each stack is to hold. Raises `UsageError` if the launcher needs an image and a stack has none."""
    stack_specs = specs.read(request.sides, request.settings.site.containers.base)
    needs_images = isinstance(launcher(request.settings), Remote)
    for spec in stack_specs:
        if needs_images and not spec.image:
            raise UsageError(
                f"A pod needs an image, and the {spec.name} has none. Set {spec.role}.image= or site.containers.base."
            )
    return stack_specs


def images(request: RunRequest) -> Images:
    """The site's container tools."""
    settings = request.settings
    chosen = launcher(settings)
    remote = chosen.output_of if isinstance(chosen, Remote) else None
    return Images(settings.site.containers, not chosen.queues, pending.compiled_ops(request.plan), say, remote)


def folder(settings: Settings, stem: str | None = None) -> RunFolder:
    """The folder that `out=` names, or a new one under results/ that is named for the sweep."""
    return named_folder(settings.out, stem or settings.sweep or "matrix")


def named_folder(out: str | None, stem: str) -> RunFolder:
    """The folder `out`, or else a new one under results/ that is named for `stem` and the time."""
    if out:
        return RunFolder(Path(out))
    stem = f"{Path(stem).name}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return RunFolder(next(path for name in names if not (path := Path("results", name)).exists()))
