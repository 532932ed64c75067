"""Readies the stacks of a run: resolved, built, and checked against what was asked."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from runner.errors import UsageError
from runner.plan.secrets import public
from runner.prose import listing
from runner.stacks import environment, interpreter, local_sources, pip_settings, resolve
from runner.stacks.environment import Environment
from runner.stacks.pip_settings import PipSettings
from runner.stacks.specs import Spec
from runner.store.manifest import Lock, Stack

Say = Callable[[str], None]


@dataclass(frozen=True)
class Ready:
    stack: Stack
    environment: Environment


def new(asked: list[Spec], defaults: Mapping[str, str], allow_same: bool, say: Say) -> list[Ready]:
    """Every stack is resolved before any is built, so that a bad pin costs no download."""
    pip = pip_settings.read()
    baseline = resolve.resolve(asked[0], defaults, pip, None)
    candidates = [resolve.resolve(spec, defaults, pip, baseline) for spec in asked[1:]]
    for candidate in candidates:
        if not allow_same and _contents(candidate) == _contents(baseline):
            raise UsageError(
                f"The candidate ({candidate.spec.label}) is the same stack as the baseline, so there is nothing to "
                "qualify. Pin another version on either side, or pass allow_same=true."
            )
    return [_first_build(resolved, defaults, pip, say) for resolved in (baseline, *candidates)]


def again(asked: list[Spec], stored: list[Stack], say: Say) -> list[Ready]:
    """From the stored locks, so that `latest` and branches stay where they were."""
    pip = pip_settings.read()
    return [Ready(stack, _build(stack.lock, spec, pip, say)) for spec, stack in zip(asked, stored, strict=True)]


def _contents(resolved: resolve.Resolved) -> object:
    return resolved.lock.model_dump(exclude={"python"}), resolved.spec.env


def _build(lock: Lock, spec: Spec, pip: PipSettings, say: Say) -> Environment:
    if not environment.is_built(lock):
        say(f"Building the {spec.name} stack ({len(lock.install)} packages to install)")
    installer, _ = resolve.installer_for(spec, pip)
    for pin in spec.pins.values():
        if pin.kind == "local":  # a stored lock names its wheel, which the cache may have lost since
            local_sources.wheel(Path(pin.value), installer)
    return environment.build(lock, spec, installer)


def _first_build(resolved: resolve.Resolved, defaults: Mapping[str, str], pip: PipSettings, say: Say) -> Ready:
    spec, lock = resolved.spec, resolved.lock
    built = _build(lock, spec, pip, say)
    found = interpreter.inspect(str(built.python))
    overridden = [
        f"{dependant} {found.versions[dependant]} asks for {name}{demand.specifier}, and gets {found.versions[name]}."
        for dependant, demand in found.unmet_demands()
        if (name := canonicalize_name(demand.name)) in lock.install or dependant in lock.install
    ]
    if resolved.forced and overridden:
        _check_imports(
            spec, built, [name for name, pin in defaults.items() if pin and name in found.versions], overridden
        )
    promised = {name: pin.removeprefix("==") for name, pin in lock.install.items() if pin.startswith("==")}
    stack = Stack(
        name=spec.name,
        label=spec.label,
        lock=lock,
        versions=found.versions | promised,  # where the environment was tampered with, the worker will object
        pinned=sorted({*defaults, *spec.pins} & set(found.versions | promised)),
        env=public(spec.env),
        warnings=[*resolved.warnings, *overridden],
    )
    return Ready(stack, built)


def _check_imports(spec: Spec, built: Environment, packages: list[str], overridden: list[str]) -> None:
    """An override may be tried, but one that leaves the stack unable to start is a mistake in the pins."""
    modules = ", ".join(name.replace("-", "_") for name in packages)
    lazy = "from transformers import PreTrainedModel" if "transformers" in packages else ""
    done = subprocess.run(
        [built.python, "-I", "-c", f"import {modules}\n{lazy}"],
        env={**os.environ, **built.variables},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "Error" in line and not line.startswith(" ")]
        raise UsageError(
            f"{listing(spec.pins.values())} cannot be installed together: {' '.join(overridden)} With that "
            f"overridden, the stack does not import ({errors[0] if errors else 'it crashes'}). Pin a version in range."
        )
