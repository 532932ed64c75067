"""Prepares the stacks of a run: resolves them, builds them, and checks them against what was asked."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from runner.config.secrets import mask_secrets
from runner.errors import UsageError
from runner.formatting import count, listing
from runner.plan import packages
from runner.stacks import environment, interpreter, local_sources, pip_settings, resolve
from runner.stacks.environment import Environment
from runner.stacks.images import builder, runtimes
from runner.stacks.images.provider import Images
from runner.stacks.installer import Installer, InstallerError
from runner.stacks.interpreter import Interpreter
from runner.stacks.last_locks import resolve_or_recall
from runner.stacks.pip_settings import PipSettings
from runner.stacks.specs import StackSpec
from runner.store.manifest import Lock, Stack

Say = Callable[[str], None]
_UNMET = ", and gets "  # in a warning, between a requirement and the version that does not meet it


@dataclass(frozen=True)
class PreparedStack:
    """A stack that is built: its stored record, and how to run it."""

    stack: Stack
    environment: Environment


def from_pins(
    asked: list[StackSpec], defaults: Mapping[str, str], allow_same: bool, say: Say, images: Images | None = None
) -> list[PreparedStack]:
    """Resolve and build the stacks of a new run. The first spec is the baseline's.

    Every stack is resolved before any is built, so that a bad pin costs no download. Raises UsageError for a bad pin,
    and for a candidate that equals the baseline unless `allow_same` is set.
    """
    stack_builder = _StackBuilder(pip_settings.read(), images or Images(say=say), say)
    pinned = [replace(spec, image=stack_builder.images.pin(spec.image)) if spec.image else spec for spec in asked]
    baseline = resolve_or_recall(stack_builder.with_base_interpreter(pinned[0]), defaults, stack_builder.pip, None)
    candidates = [
        resolve_or_recall(stack_builder.with_base_interpreter(spec), defaults, stack_builder.pip, baseline)
        for spec in pinned[1:]
    ]
    for candidate in candidates:
        if not allow_same and _comparable(candidate) == _comparable(baseline):
            raise UsageError(
                f"The candidate ({candidate.spec.label}) is the same stack as the baseline, so there is nothing to "
                "qualify. Pin another version on either side, or pass allow_same=true."
            )
    changing: set[str] = set()
    for candidate in candidates:
        differences = candidate.lock.install.items() ^ baseline.lock.install.items()
        changing.update(name for name, _ in differences)
    stacks = []
    for spec, resolved in zip(asked, (baseline, *candidates), strict=True):
        image = stack_builder.image(resolved.lock, resolved.spec, changing)
        built = stack_builder.environment(resolved.lock, resolved.spec, image)
        stack = _stack_record(resolved, built, stack_builder.contents(resolved, built, image), defaults)
        stacks.append(PreparedStack(stack.model_copy(update={"image": image, "image_as_named": spec.image}), built))
    return stacks


def from_locks(
    asked: list[StackSpec], stored: list[Stack], say: Say, images: Images | None = None
) -> list[PreparedStack]:
    """Rebuild a resumed run's stacks from its stored locks, so that `latest`, branches and tags do not move."""
    stack_builder = _StackBuilder(pip_settings.read(), images or Images(say=say), say)
    return [
        PreparedStack(stack, stack_builder.environment(stack.lock, replace(spec, image=stack.lock.image), stack.image))
        for spec, stack in zip(asked, stored, strict=True)
    ]


@dataclass(frozen=True)
class _StackBuilder:
    pip: PipSettings
    images: Images
    say: Say

    def with_base_interpreter(self, spec: StackSpec) -> StackSpec:
        """Fill in `spec.base` from the spec's image, if it has one."""
        if spec.image is None or spec.base:
            return spec
        return replace(spec, base=self.images.interpreter(spec.image, spec.python_in_image, spec.role))

    def image(self, lock: Lock, spec: StackSpec, changing: set[str]) -> str | None:
        """Return the image to run in: one built from the lock if the site has a builder, or else the base."""
        if not (lock.image and spec.base and lock.install and self.images.builds_on(lock.image)):
            return lock.image
        with self._installer(spec) as installer:
            return self.images.build(lock, spec.base, installer, changing, spec.name)

    def environment(self, lock: Lock, spec: StackSpec, image: str | None) -> Environment:
        """Build whatever the stack needs besides `image`."""
        container = self.images.container(image) if image else None
        image_has_it_all = image != lock.image or not lock.install
        python = Path(lock.python) if image == lock.image else builder.home(lock) / "bin" / "python"
        if container and self.images.remote:
            spec = spec if image_has_it_all else self.with_base_interpreter(spec)
            with self._installer(spec) as installer:
                return environment.for_a_pod(lock, spec, installer, container, python if image_has_it_all else None)
        if image and container and image_has_it_all:
            return environment.in_image(image, python, spec, container)
        if not environment.is_built(lock):
            self.say(f"Building the {spec.name} stack ({count(len(lock.install), 'package')} to install)")
            spec = self.with_base_interpreter(spec)
        with self._installer(spec) as installer:
            return environment.build(lock, spec, installer, container)

    def contents(self, resolved: resolve.Resolved, built: Environment, image: str | None) -> Interpreter:
        """List the packages that the built stack really has."""
        if not (self.images.remote and image and resolved.spec.base):
            return interpreter.inspect(str(built.python), built.within())
        if image == resolved.lock.image:
            return environment.overlaid_packages(resolved.spec.base, built)
        return self.images.inspect(image, str(built.python), resolved.spec.role)

    @contextlib.contextmanager
    def _installer(self, spec: StackSpec) -> Iterator[Installer]:
        installer, _ = resolve.installer_for(spec, self.pip)
        try:
            for pin in spec.pins.values():
                if pin.kind == "local":  # a stored lock names its wheel, which the cache may have lost since
                    local_sources.wheel(Path(pin.value), installer)
            yield installer
        except InstallerError as error:
            raise UsageError(f"The {spec.name} stack does not install. Mend or change its pins:\n{error}") from None


def _comparable(resolved: resolve.Resolved) -> object:
    return resolved.lock.model_dump(exclude={"python"}), resolved.spec.env


def _stack_record(
    resolved: resolve.Resolved, built: Environment, installed: Interpreter, defaults: Mapping[str, str]
) -> Stack:
    spec = resolved.spec
    lock = resolved.lock
    overridden = _overridden_requirements(lock, installed)
    if resolved.forced and overridden and not built.in_a_pod:
        libraries = [name for name, pin in defaults.items() if pin and name in installed.versions]
        _check_imports(spec, built, libraries, overridden)
    locked_versions = {name: pin.removeprefix("==") for name, pin in lock.install.items() if pin.startswith("==")}
    return Stack(
        name=spec.name,
        label=spec.label,
        lock=lock,
        versions=installed.versions
        | locked_versions,  # where the environment was tampered with, the worker will object
        pinned=sorted({*defaults, *spec.pins} & set(installed.versions | locked_versions)),
        env=mask_secrets(spec.env),
        warnings=[*resolved.warnings, *overridden],
        listed=sorted(resolved.listed - (installed.dependencies() - packages.TRAINING_LIBRARIES)),
    )


def new_conflicts(baseline: Stack, candidate: Stack) -> list[str]:
    """The candidate's warnings about a requirement that is unmet, and that was not unmet on the baseline."""
    unmet_before = {warning.partition(_UNMET)[0] for warning in baseline.warnings}
    conflicts = [warning for warning in candidate.warnings if _UNMET in warning]
    return [warning for warning in conflicts if warning.partition(_UNMET)[0] not in unmet_before]


def _overridden_requirements(lock: Lock, installed: Interpreter) -> list[str]:
    """Word a warning for each unmet requirement that involves a package that we installed."""
    versions = installed.versions
    warnings = []
    for dependant, demand in installed.unmet_demands():
        name = canonicalize_name(demand.name)
        if name in lock.install or dependant in lock.install:
            wanted = f"{name}{demand.specifier}"
            warnings.append(f"{dependant} {versions[dependant]} asks for {wanted}{_UNMET}{versions[name]}.")
    return warnings


def _check_imports(spec: StackSpec, built: Environment, libraries: list[str], overridden: list[str]) -> None:
    """An override may be tried, but one that leaves the stack unable to start is a mistake in the pins."""
    modules = ", ".join(name.replace("-", "_") for name in libraries)
    lazy = "from transformers import PreTrainedModel" if "transformers" in libraries else ""
    result = subprocess.run(
        [*built.within(), built.python, "-I", "-c", f"import {modules}\n{lazy}"],
        env=runtimes.environment(built.container, os.environ, ()) | built.variables,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "Error" in line and not line.startswith(" ")]
        raise UsageError(
            f"{listing(spec.pins.values())} cannot be installed together: {' '.join(overridden)} With that "
            f"overridden, the stack does not import ({errors[0] if errors else 'it crashes'}). Pin a version in range."
        )
