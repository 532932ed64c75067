"""From a verb's command line to what it asks for, and where."""

from __future__ import annotations

import argparse
import itertools
import time
from pathlib import Path

from runner.cli.console import say
from runner.config.settings import Settings
from runner.errors import UsageError
from runner.launch.interface import Launcher, Remote
from runner.launch.registry import LAUNCHERS
from runner.plan import models
from runner.plan import request as requests
from runner.plan.request import RunRequest
from runner.protocol.model_tasks import TASKS
from runner.scheduler import pending
from runner.stacks import model_types, prepare, specs
from runner.stacks.images.provider import Images
from runner.stacks.specs import StackSpec
from runner.store.folder import RunFolder


def read(options: argparse.Namespace, needs_cells: bool = True, may_fetch: bool = False) -> RunRequest:
    """Composes and checks the request, and prints the plan's warnings. For `tiny:all`, it builds the stacks."""
    folders = [folder.expanduser() for folder in options.config_dir]
    arguments = (options.overrides, folders, lambda settings: launcher(settings).gpus(), needs_cells)
    request = requests.read(*arguments, may_fetch=may_fetch)
    if needs_cells and models.EVERY_TYPE in request.plan.models:
        request = requests.read(*arguments, may_fetch=may_fetch, model_types=_model_types(request))
    for warning in request.plan.warnings:
        say(f"warning: {warning}")
    return request


def _model_types(request: RunRequest) -> list[str]:
    """Those that any stack has for any of the plan's tasks."""
    tasks = {cell.task for cell in request.plan.cells}
    auto_classes = [name for task, names in TASKS.items() if tasks & {task, "auto"} for name in names]
    site_images = images(request)
    prepared = prepare.from_pins(stacks(request), request.default_pins, True, say, site_images)
    return sorted({name for ready in prepared for name in model_types.of(ready.environment, auto_classes, site_images)})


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
