"""Readies the stacks of a run: resolved, built, and checked against what was asked."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from runner.config.secrets import public
from runner.errors import UsageError
from runner.formatting import count, listing
from runner.plan import packages
from runner.stacks import environment, interpreter, local_sources, pip_settings, resolve
from runner.stacks.environment import Environment
from runner.stacks.images import builder, runtimes
from runner.stacks.images.provider import Images
from runner.stacks.installer import Installer, InstallerError
from runner.stacks.interpreter import Interpreter
from runner.stacks.pip_settings import PipSettings
from runner.stacks.specs import Spec
from runner.store.manifest import Lock, Stack

Say = Callable[[str], None]


@dataclass(frozen=True)
class Ready:
    stack: Stack
    environment: Environment


def new(
    asked: list[Spec], defaults: Mapping[str, str], allow_same: bool, say: Say, images: Images | None = None
) -> list[Ready]:
    """Every stack is resolved before any is built, so that a bad pin costs no download."""
    maker = _Maker(pip_settings.read(), images or Images(say=say), say)
    pinned = [replace(spec, image=spec.image and maker.images.pin(spec.image)) for spec in asked]
    baseline = resolve.resolve(maker.opened(pinned[0]), defaults, maker.pip, None)
    candidates = [resolve.resolve(maker.opened(spec), defaults, maker.pip, baseline) for spec in pinned[1:]]
    for candidate in candidates:
        if not allow_same and _contents(candidate) == _contents(baseline):
            raise UsageError(
                f"The candidate ({candidate.spec.label}) is the same stack as the baseline, so there is nothing to "
                "qualify. Pin another version on either side, or pass allow_same=true."
            )
    changing = {name for one in candidates for name, _ in one.lock.install.items() ^ baseline.lock.install.items()}
    stacks = []
    for spec, resolved in zip(asked, (baseline, *candidates), strict=True):
        image = maker.image(resolved.lock, resolved.spec, changing)
        built = maker.environment(resolved.lock, resolved.spec, image)
        stack = _described(resolved, built, maker.contents(resolved, built, image), defaults)
        stacks.append(Ready(stack.model_copy(update={"image": image, "image_as_named": spec.image}), built))
    return stacks


def again(asked: list[Spec], stored: list[Stack], say: Say, images: Images | None = None) -> list[Ready]:
    """From the stored locks, so that `latest`, branches and tags stay where they were."""
    maker = _Maker(pip_settings.read(), images or Images(say=say), say)
    return [
        Ready(stack, maker.environment(stack.lock, replace(spec, image=stack.lock.image), stack.image))
        for spec, stack in zip(asked, stored, strict=True)
    ]


@dataclass(frozen=True)
class _Maker:
    pip: PipSettings
    images: Images
    say: Say

    def opened(self, spec: Spec) -> Spec:
        if spec.image is None or spec.base:
            return spec
        return replace(spec, base=self.images.interpreter(spec.image, spec.python_in_image, spec.role))

    def image(self, lock: Lock, spec: Spec, changing: set[str]) -> str | None:
        if not (lock.image and spec.base and lock.install and self.images.builds_on(lock.image)):
            return lock.image
        with self._installer(spec) as installer:
            return self.images.build(lock, spec.base, installer, changing, spec.name)

    def environment(self, lock: Lock, spec: Spec, image: str | None) -> Environment:
        container = self.images.container(image) if image else None
        whole = image != lock.image or not lock.install
        python = Path(lock.python) if image == lock.image else builder.home(lock) / "bin" / "python"
        if container and self.images.remote:
            spec = spec if whole else self.opened(spec)
            with self._installer(spec) as installer:
                return environment.for_a_pod(lock, spec, installer, container, python if whole else None)
        if image and container and whole:
            return environment.in_image(image, python, spec, container)
        if not environment.is_built(lock):
            self.say(f"Building the {spec.name} stack ({count(len(lock.install), 'package')} to install)")
            spec = self.opened(spec)
        with self._installer(spec) as installer:
            return environment.build(lock, spec, installer, container)

    def contents(self, resolved: resolve.Resolved, built: Environment, image: str | None) -> Interpreter:
        if not (self.images.remote and image and resolved.spec.base):
            return interpreter.inspect(str(built.python), built.within())
        if image == resolved.lock.image:
            return environment.laid_over(resolved.spec.base, built)
        return self.images.inspect(image, str(built.python), resolved.spec.role)

    @contextlib.contextmanager
    def _installer(self, spec: Spec) -> Iterator[Installer]:
        installer, _ = resolve.installer_for(spec, self.pip)
        try:
            for pin in spec.pins.values():
                if pin.kind == "local":  # a stored lock names its wheel, which the cache may have lost since
                    local_sources.wheel(Path(pin.value), installer)
            yield installer
        except InstallerError as error:
            raise UsageError(f"The {spec.name} stack does not install. Mend or change its pins:\n{error}") from None


def _contents(resolved: resolve.Resolved) -> object:
    return resolved.lock.model_dump(exclude={"python"}), resolved.spec.env


def _described(
    resolved: resolve.Resolved, built: Environment, found: Interpreter, defaults: Mapping[str, str]
) -> Stack:
    spec, lock = resolved.spec, resolved.lock
    overridden = [
        f"{dependant} {found.versions[dependant]} asks for {name}{demand.specifier}, and gets {found.versions[name]}."
        for dependant, demand in found.unmet_demands()
        if (name := canonicalize_name(demand.name)) in lock.install or dependant in lock.install
    ]
    if resolved.forced and overridden and not built.in_a_pod:
        _check_imports(
            spec, built, [name for name, pin in defaults.items() if pin and name in found.versions], overridden
        )
    promised = {name: pin.removeprefix("==") for name, pin in lock.install.items() if pin.startswith("==")}
    return Stack(
        name=spec.name,
        label=spec.label,
        lock=lock,
        versions=found.versions | promised,  # where the environment was tampered with, the worker will object
        pinned=sorted({*defaults, *spec.pins} & set(found.versions | promised)),
        env=public(spec.env),
        warnings=[*resolved.warnings, *overridden],
        listed=sorted(resolved.listed - (found.dependencies() - packages.TRAINING_LIBRARIES)),
    )


def _check_imports(spec: Spec, built: Environment, libraries: list[str], overridden: list[str]) -> None:
    """An override may be tried, but one that leaves the stack unable to start is a mistake in the pins."""
    modules = ", ".join(name.replace("-", "_") for name in libraries)
    lazy = "from transformers import PreTrainedModel" if "transformers" in libraries else ""
    done = subprocess.run(
        [*built.within(), built.python, "-I", "-c", f"import {modules}\n{lazy}"],
        env=runtimes.environment(built.container, os.environ, ()) | built.variables,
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
