"""The command that runs a single cell, on the same versions as a run."""

from __future__ import annotations

import shlex

from runner.plan.axes import Axes
from runner.store.manifest import Manifest, Stack

_OF_THE_STACKS_AND_SITE = (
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


def command(manifest: Manifest, candidate: Stack, cell_id: str) -> str | None:
    """None for a run that did not store its command line."""
    if not manifest.arguments:
        return None
    return _line(manifest.arguments, _pins(manifest, candidate) | {"cells": cell_id})


def of_axes(manifest: Manifest, candidate: Stack, axes: Axes) -> str:
    """For a built-in cell that the run did not have."""
    only = {"only": "[{" + ",".join(f"{name}:{value}" for name, value in axes.items()) + "}]"}
    if not manifest.arguments:
        sides = {"baseline": manifest.baseline, "candidate": candidate}
        versions = {
            f"{role}.{name}": stack.versions[name].partition("+")[0]
            for role, stack in sides.items()
            for name in _LIBRARIES
            if name in stack.versions
        }
        return _line([], only | versions)
    kept = [word for word in manifest.arguments if _key(word).partition(".")[0] in _OF_THE_STACKS_AND_SITE]
    pins = {key: value for key, value in _pins(manifest, candidate).items() if not key.endswith(".ds_config")}
    return _line([word for word in kept if not _key(word).endswith(".ds_config")], only | pins)


def _pins(manifest: Manifest, candidate: Stack) -> dict[str, str]:
    sides = {"baseline": manifest.baseline} | ({} if candidate is manifest.baseline else {"candidate": candidate})
    return {f"{role}.{key}": as_resolved(stack, key) for role, stack in sides.items() for key in stack.named}


def _line(arguments: list[str], fixed: dict[str, str]) -> str:
    kept = [word for word in arguments if _key(word) not in fixed]
    return shlex.join(["python", "-m", "runner", *kept, *(f"{key}={value}" for key, value in fixed.items())])


def _key(argument: str) -> str:
    return argument.lstrip("+").partition("=")[0]


def as_resolved(stack: Stack, key: str) -> str:
    """`latest`, a branch and a tag have all moved on by the time that the command is run."""
    if key == "image" and stack.lock.image and not stack.lock.image.startswith("/"):
        return stack.lock.image
    locked = stack.lock.install.get(key, "")
    if locked.startswith(" @ git+"):
        return locked.removeprefix(" @ ")
    return stack.versions.get(key, "latest") if stack.named[key] == "latest" else stack.named[key]
