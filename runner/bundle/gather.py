"""Fills a bundle's folder. docs/offline.md describes what is in it."""

from __future__ import annotations

import json
import shutil
import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import runner
from runner.bundle import entry
from runner.bundle import target as targets
from runner.bundle.wheels import WheelFetcher
from runner.config.composer import SHIPPED_CONFIG_DIR
from runner.config.record import digest
from runner.errors import UsageError
from runner.formatting import count
from runner.stacks import pip_settings, resolve
from runner.stacks.images.builder import DOCKERFILE
from runner.stacks.installer import InstallerError
from runner.stacks.interpreter import Interpreter
from runner.stacks.pip_settings import PipSettings
from runner.stacks.specs import StackSpec

_DISTRIBUTION = "release-qualification-runner"


@dataclass(frozen=True)
class Order:
    """What a bundle is to hold."""

    specs: list[StackSpec]  # the baseline's first
    default_pins: Mapping[str, str]
    target: Interpreter
    extras: Sequence[str]  # further requirements for the runner's own environment


def make(folder: Path, order: Order, say: Callable[[str], None]) -> list[resolve.Resolved]:
    """Write a bundle, and return its stacks. An earlier bundle in `folder` is replaced once the new one is whole."""
    _check(folder, order)
    pip = pip_settings.read()
    specs = [replace(spec, base=spec.base or order.target) for spec in order.specs]
    baseline = resolve.resolve(specs[0], order.default_pins, pip, None)
    stacks = [baseline, *(resolve.resolve(spec, order.default_pins, pip, baseline) for spec in specs[1:])]
    of_the_runner, left_out = _runner_requirements(order, pip)
    for stack in stacks:
        left_out |= stack.fixed.keys() - stack.lock.install.keys()

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
        new = Path(scratch, "new")
        _copy_the_runner(new)
        fetcher = WheelFetcher(pip, order.target)
        say(f"Fetching {count(len(of_the_runner), 'wheel')} for the runner")
        fetcher.fetch_all(dict.fromkeys(of_the_runner, new / entry.RUNNER_WHEELS))
        say(f"Fetching the wheels of {count(len(stacks), 'stack')}")
        _fetch_stacks(stacks, fetcher, new)
        facts = {
            "id": uuid.uuid4().hex[:16],
            "python": targets.minor_version(order.target),
            "machine": order.target.machine,
            "over_installed": bool(order.target.versions),
            "left_out": sorted(left_out),
        }
        (new / entry.FACTS).write_text(json.dumps(facts, indent=1), encoding="utf-8")
        if folder.exists():
            folder.rename(Path(scratch, "old"))
        new.rename(folder)
    return stacks


def built_wheel(bundle: Path, pin: str) -> Path:
    """The wheel in a bundle that a locked checkout, git URL or wheel file became."""
    return next(_folder_for(pin, bundle).glob("*.whl"))


def _check(folder: Path, order: Order) -> None:
    if folder.exists():
        contents = {path.name for path in folder.iterdir()} - {"__pycache__"} if folder.is_dir() else {folder.name}
        is_a_bundle = entry.FACTS in contents and contents <= entry.CONTENTS
        if contents and not is_a_bundle:
            raise UsageError(f"{folder} holds other files than a bundle's, which would be lost. Name a new folder.")
    for spec in order.specs:
        if spec.image:
            raise UsageError(
                f"The {spec.name} stack is in an image, and a bundle holds only wheels. Copy the image as a file, and "
                "list its packages with --installed."
            )
        if spec.base != order.specs[0].base:
            raise UsageError("A bundle is for one interpreter. Leave out candidate.python=.")


def _runner_requirements(order: Order, pip: PipSettings) -> tuple[list[str], set[str]]:
    """Returns those to fetch, and the names of those that the target has. pip installs the rest, so it always comes."""
    wanted = [line for line in metadata.requires(_DISTRIBUTION) or [] if "extra ==" not in line]
    installed = {name: version for name, version in order.target.versions.items() if name != "pip"}
    installer, _ = resolve.installer_for(replace(order.specs[0], base=order.target, requirements=None), pip)
    with tempfile.TemporaryDirectory() as placeholders:
        keep = [f"{name}=={version}" for name, version in installed.items()]
        installer = installer.assuming_installed(installed, Path(placeholders))
        try:
            versions = installer.resolve([*wanted, *order.extras], keep=keep).versions()
        except InstallerError as error:
            raise UsageError(
                f"The runner's own packages do not resolve for that Python. Check the options of `bundle`:\n{error}"
            ) from None
    left_out = {name for name, version in versions.items() if installed.get(name) == version}
    return [f"{name}=={version}" for name, version in versions.items() if name not in left_out], left_out


def _copy_the_runner(folder: Path) -> None:
    """Lays it out as its wheel does."""
    package = folder / entry.SOURCE / "runner"
    shutil.copytree(Path(runner.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(SHIPPED_CONFIG_DIR, package / "conf", dirs_exist_ok=True)
    (package / "docker").mkdir(exist_ok=True)
    shutil.copy(DOCKERFILE, package / "docker")
    shutil.copy(entry.__file__, folder / "__main__.py")


def _fetch_stacks(stacks: list[resolve.Resolved], fetcher: WheelFetcher, bundle: Path) -> None:
    (bundle / entry.STACK_WHEELS).mkdir()
    fetched: set[str] = set()
    for stack in stacks:
        installer, _ = resolve.installer_for(stack.spec, fetcher.pip)
        wanted = {f"{name}{pin}": _folder_for(pin, bundle) for name, pin in stack.lock.install.items()}
        missing = {requirement: folder for requirement, folder in wanted.items() if requirement not in fetched}
        replace(fetcher, pip=installer.pip).fetch_all(missing)
        fetched.update(missing)


def _folder_for(pin: str, bundle: Path) -> Path:
    """A wheel that comes from no index has a folder of its own, so that it is never taken for that release."""
    folder = bundle / entry.STACK_WHEELS
    return folder if pin.startswith("==") else folder / digest(pin)[:8]
