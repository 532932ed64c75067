"""The command that runs a single cell, on the same versions as a run."""

from __future__ import annotations

import shlex

from runner.plan.axes import Axes
from runner.store.manifest import Manifest, Stack

_STACK_AND_SITE_KEYS = (
    "--config-dir",
    "baseline",
    "candidate",
    "stack",
    "launcher",
    "site",
    "device",
    "ranks_per_gpu",
)
_LIBRARIES = ("torch", "deepspeed", "transformers", "accelerate")


def for_cell(manifest: Manifest, candidate: Stack, cell_id: str, verb: str = "") -> str | None:
    """Builds the command that runs one cell of a run again. None if the run did not store its command line."""
    if not manifest.arguments:
        return None
    arguments = [verb, *manifest.arguments] if verb else manifest.arguments
    return _command_line(arguments, _resolved_pins(manifest, candidate) | {"cells": cell_id})


def for_axes(manifest: Manifest, candidate: Stack, axes: Axes) -> str:
    """Builds the command that runs a built-in cell that the run did not have, on the run's stacks and site."""
    point = ",".join(f"{name}:{value}" for name, value in axes.items())
    only = {"only": "[{" + point + "}]"}
    if not manifest.arguments:
        return _command_line([], only | _library_versions(manifest, candidate))
    arguments = []
    for argument in manifest.arguments:
        key = _key(argument)
        if key.partition(".")[0] in _STACK_AND_SITE_KEYS and not key.endswith(".ds_config"):
            arguments.append(argument)
    pins = {key: value for key, value in _resolved_pins(manifest, candidate).items() if not key.endswith(".ds_config")}
    return _command_line(arguments, only | pins)


def _library_versions(manifest: Manifest, candidate: Stack) -> dict[str, str]:
    versions = {}
    for role, stack in (("baseline", manifest.baseline), ("candidate", candidate)):
        for name in _LIBRARIES:
            if name in stack.versions:
                versions[f"{role}.{name}"] = stack.versions[name].partition("+")[0]
    return versions


def _resolved_pins(manifest: Manifest, candidate: Stack) -> dict[str, str]:
    stacks = {"baseline": manifest.baseline}
    if candidate is not manifest.baseline:
        stacks["candidate"] = candidate
    return {f"{role}.{key}": as_resolved(stack, key) for role, stack in stacks.items() for key in stack.named}


def _command_line(arguments: list[str], overrides: dict[str, str]) -> str:
    kept = [argument for argument in arguments if _key(argument) not in overrides]
    return shlex.join(["python", "-m", "runner", *kept, *(f"{key}={value}" for key, value in overrides.items())])


def _key(argument: str) -> str:
    return argument.lstrip("+").partition("=")[0]


def as_resolved(stack: Stack, key: str) -> str:
    """Returns what a stack's key resolved to, since `latest`, a branch or a tag can point elsewhere later."""
    if key == "image" and stack.lock.image and not stack.lock.image.startswith("/"):
        return stack.lock.image
    locked = stack.lock.install.get(key, "")
    if locked.startswith(" @ git+"):
        return locked.removeprefix(" @ ")
    return stack.versions.get(key, "latest") if stack.named[key] == "latest" else stack.named[key]
