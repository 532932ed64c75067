"""The `bundle` verb."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from runner.bundle import entry, gather, target
from runner.cli.console import say, show
from runner.errors import UsageError
from runner.formatting import size
from runner.plan import request as requests
from runner.stacks import specs
from runner.stacks.resolve import Resolved

_AS_IF_GPUS = 8  # so that the packages which only cells on GPUs need come too


def main(options: argparse.Namespace) -> int:
    """Writes the bundle, and prints the command that runs from it."""
    folder = options.folder.expanduser()
    if "=" in folder.name or folder.name.startswith("+"):
        raise UsageError(f"{options.folder} is a setting, where the bundle's folder should be. Write that first.")
    config_dirs = [config_dir.expanduser() for config_dir in options.config_dir]
    request = requests.read(options.overrides, config_dirs, _AS_IF_GPUS, needs_cells=False)
    stack_specs = specs.read(request.sides, request.settings.site.containers.base)
    interpreter = stack_specs[0].base
    if interpreter and (options.python_version or options.platform or options.installed):
        raise UsageError("baseline.python= already says which Python the bundle is for. Leave out the other options.")
    interpreter = interpreter or target.describe(options.python_version, options.platform, options.installed)

    order = gather.Order(stack_specs, request.default_pins, interpreter, options.extras)
    stacks = gather.make(folder.resolve(), order, say)
    for stack in stacks:
        for warning in stack.warnings:
            say(f"warning: in the {stack.spec.name} stack, {warning}")
    total = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    platform = target.platform_tags(interpreter)[0]
    show(f"{folder} holds {size(total)}, for Python {target.minor_version(interpreter)} on {platform}.")
    show("Copy it to that machine, and run there:\n")
    print(
        "  " + shlex.join([interpreter.path or "python3", str(folder), *_arguments(request.arguments, stacks, folder)])
    )
    return 0


def _arguments(typed: tuple[str, ...], stacks: list[Resolved], folder: Path) -> list[str]:
    """The command line again, with the bundle's own files in place of whatever needs a network."""
    replaced: dict[str, list[str]] = {}
    for stack in stacks:
        for key, value in _offline_values(stack, folder).items():
            values = replaced.setdefault(key, [])
            if value not in values:
                values.append(value)
    kept = [argument for argument in typed if argument.lstrip("+").partition("=")[0] not in replaced]
    return [*kept, *(f"{key}={','.join(values)}" for key, values in replaced.items())]


def _offline_values(stack: Resolved, folder: Path) -> dict[str, str]:
    role = stack.spec.role
    values = {}
    for package, pin in stack.spec.pins.items():
        if not pin.key.startswith(role):  # the baseline's
            continue
        locked = stack.fixed.get(package, f"=={pin.value}")
        is_a_release = locked.startswith("==")
        values[pin.key] = locked.removeprefix("==") if is_a_release else str(gather.built_wheel(folder, locked))
    if stack.spec.torch_index:
        values[f"{role}.torch"] = stack.fixed.get("torch", "").removeprefix("==") or stack.lock.inherited["torch"]
        values[f"{role}.torch_index"] = str(folder / entry.STACK_WHEELS)
    return values
