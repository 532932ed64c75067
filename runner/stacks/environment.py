"""Where a stack runs: the virtual environment of its lock, built once, or an image."""

from __future__ import annotations

import contextlib
import os
import platform
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from runner.config.record import digest
from runner.config.site import Mount
from runner.protocol import startup_hook
from runner.stacks import cache, interpreter
from runner.stacks.images import in_pods, runtimes, tools
from runner.stacks.images.runtimes import Container
from runner.stacks.installer import Installer
from runner.stacks.interpreter import Interpreter
from runner.stacks.specs import StackSpec
from runner.store.manifest import Lock

_PACKAGES = "venv/lib/python*/site-packages"
_BYTECODE_SOURCES = 2


@dataclass(frozen=True)
class Environment:
    """How to run a stack: its interpreter, the environment variables that it needs, and its container if any."""

    python: Path
    variables: dict[str, str]
    container: Container | None = None

    @property
    def in_a_pod(self) -> bool:
        """Whether it runs only on Kubernetes, and so cannot be run from this machine."""
        return self.container is not None and self.container.runtime == "pod"

    def within(self) -> list[str]:
        """The command that enters its container from this machine, if it has one."""
        return runtimes.prefix(self.container.outside_a_job()) if self.container else []


def is_built(lock: Lock) -> bool:
    """Tell whether the cache has a lock's virtual environment."""
    return cache.find("environments", _key(lock)) is not None


def build(lock: Lock, spec: StackSpec, installer: Installer, container: Container | None = None) -> Environment:
    """Build a lock's virtual environment in the cache, or reuse it.

    With a container, the environment stays on this machine, and is mounted and laid over the image's packages.
    """

    def fill(folder: Path) -> None:
        venv = folder / "venv"
        if container:
            within = runtimes.prefix(container.with_mounts([folder]).outside_a_job())
            tools.call([*within, lock.python, "-m", "venv", "--without-pip", str(venv)], "Pins cannot go over it.")
            installer.stage(venv, lock.requirements(), lock.python_version, venv)
        else:
            installer.create(venv, lock.requirements())
        _share_bytecode(folder)
        (next(folder.glob(_PACKAGES)) / startup_hook.PTH_FILE).write_text(startup_hook.PTH_LINE)
        if lock.base and spec.base:  # named to come after our own packages
            (next(folder.glob(_PACKAGES)) / "zz-base.pth").write_text(spec.base.pth())

    folder = cache.ensure("environments", _key(lock), fill)
    variables = _variables(folder, container)
    if lock.base and not container:  # not even bytecode is written into the user's environment
        variables["PYTHONPYCACHEPREFIX"] = str(cache.root() / "bytecode")
    mounted = container.with_mounts([folder]) if container else None
    return Environment(folder / "venv/bin/python", variables | spec.env, mounted)


def in_image(pinned: str, python: Path, spec: StackSpec, container: Container) -> Environment:
    """Describe a stack that an image holds completely. It needs only a folder to write compiled ops to."""
    folder = cache.ensure("image-state", digest([pinned, python]), lambda folder: None)
    return Environment(python, _variables(folder, container) | spec.env, container.with_mounts([folder]))


def for_a_pod(
    lock: Lock, spec: StackSpec, installer: Installer, container: Container, python: Path | None
) -> Environment:
    """Describe a stack that runs in a Kubernetes pod.

    Pass `python` if the image holds the whole stack. Otherwise the pins are copied in, and laid over the image.
    Compiled ops are kept with the run's inputs, which outlast the claim's copy.
    """
    variables = {"TORCH_EXTENSIONS_DIR": str(in_pods.RUN / f"inputs/extensions.{spec.name}"), "USER": "qualify"}
    variables |= {"HOME": "/tmp", "TRITON_CACHE_DIR": f"/tmp/triton.{spec.name}", **spec.env}
    container = container.model_copy(update={"python": str(python or lock.python)})
    if python:
        return Environment(python, variables, container)
    home = Path(in_pods.STACKS, _key(lock))

    def fill(folder: Path) -> None:
        assert spec.base is not None
        installer.stage(folder / "venv", lock.requirements(), lock.python_version, home)
        (next(folder.glob(_PACKAGES)) / "zz-base.pth").write_text(spec.base.pth())
        (next(folder.glob(_PACKAGES)) / startup_hook.PTH_FILE).write_text(startup_hook.PTH_LINE)
        (folder / "venv/pyvenv.cfg").write_text(f"home = {spec.base.home}\ninclude-system-site-packages = false\n")
        (folder / "venv/bin/python").symlink_to(lock.python)

    mount = Mount(source=str(cache.ensure("overlays", _key(lock), fill) / "venv"), target=str(home))
    return Environment(home / "bin/python", variables, container.model_copy(update={"mounts": [mount]}))


def overlaid_packages(base: Interpreter, built: Environment) -> Interpreter:
    """Work out which packages a pod's environment has, without running it."""
    if built.container is None:
        return base
    for mount in built.container.mounts:
        overlay = interpreter.inspect(sys.executable, only=next(Path(mount.source).parent.glob(_PACKAGES)))
        base = replace(base, versions=base.versions | overlay.versions, demands=base.demands | overlay.demands)
    return base


def _variables(folder: Path, container: Container | None) -> dict[str, str]:
    variables = {"TORCH_EXTENSIONS_DIR": str(folder / "extensions"), "TRITON_CACHE_DIR": str(folder / "triton")}
    if container:  # it has no home of the user's, and may not know their name, which torch asks for
        variables |= {"HOME": str(folder), "USER": os.environ.get("USER", f"user{os.getuid()}")}
    return variables


def _share_bytecode(folder: Path) -> None:
    """Link the .pyc files of the newest environments into a new one.

    uv links one copy of each file into every environment, so what others have compiled is valid here too.
    Compiling torch and transformers again would triple the time of a new stack's first import.
    """
    used = [other for other in cache.entries("environments") if any(other.glob(f"{_PACKAGES}/torch/__pycache__"))]
    others = sorted(used, key=lambda other: other.stat().st_mtime)
    for other in others[-_BYTECODE_SOURCES:]:
        for compiled in other.glob(f"{_PACKAGES}/**/__pycache__/*.pyc"):
            source = compiled.parent.with_name(f"{compiled.name.partition('.')[0]}.py")
            with contextlib.suppress(OSError):  # not in this environment, or linked already
                if source.samefile(folder / source.relative_to(other)):
                    link = folder / compiled.relative_to(other)
                    link.parent.mkdir(exist_ok=True)
                    link.hardlink_to(compiled)


def _key(lock: Lock) -> str:
    return digest([lock.model_dump(), platform.machine(), startup_hook.PTH_LINE])
