"""Builds the virtual environment of a lock, once."""

from __future__ import annotations

import contextlib
import platform
from dataclasses import dataclass
from pathlib import Path

from runner.errors import UsageError
from runner.plan.record import digest
from runner.stacks import cache
from runner.stacks.installer import Installer, InstallerError
from runner.stacks.specs import Spec
from runner.store.manifest import Lock

_PACKAGES = "venv/lib/python*/site-packages"
_DONORS = 2


@dataclass(frozen=True)
class Environment:
    python: Path
    variables: dict[str, str]


def is_built(lock: Lock) -> bool:
    return cache.find("environments", _key(lock)) is not None


def build(lock: Lock, spec: Spec, installer: Installer) -> Environment:
    def fill(folder: Path) -> None:
        try:
            installer.create(folder / "venv", lock.requirements())
        except InstallerError as error:
            raise UsageError(f"The {spec.name} stack does not install. Mend or change its pins:\n{error}") from None
        _share_bytecode(folder)
        if lock.base and spec.base:
            # After our own packages, and through `addsitedir`, which also follows the base's editable installs.
            lines = "".join(f"import site; site.addsitedir({path!a})\n" for path in spec.base.site)
            (next(folder.glob(_PACKAGES)) / "zz-base.pth").write_text(lines)

    folder = cache.ensure("environments", _key(lock), fill)
    variables = {"TORCH_EXTENSIONS_DIR": str(folder / "extensions"), "TRITON_CACHE_DIR": str(folder / "triton")}
    if lock.base:  # not even bytecode is written into the user's environment
        variables["PYTHONPYCACHEPREFIX"] = str(cache.root() / "bytecode")
    return Environment(folder / "venv" / "bin" / "python", variables | spec.env)


def _share_bytecode(folder: Path) -> None:
    """uv links one copy of each file into every environment, so what others have compiled is valid here too.

    Compiling torch and transformers again would triple the time of a new stack's first import.
    """
    used = [other for other in cache.entries("environments") if any(other.glob(f"{_PACKAGES}/torch/__pycache__"))]
    others = sorted(used, key=lambda other: other.stat().st_mtime)
    for other in others[-_DONORS:]:
        for compiled in other.glob(f"{_PACKAGES}/**/__pycache__/*.pyc"):
            source = compiled.parent.with_name(f"{compiled.name.partition('.')[0]}.py")
            with contextlib.suppress(OSError):  # not in this environment, or linked already
                if source.samefile(folder / source.relative_to(other)):
                    link = folder / compiled.relative_to(other)
                    link.parent.mkdir(exist_ok=True)
                    link.hardlink_to(compiled)


def _key(lock: Lock) -> str:
    return digest([lock.model_dump(), platform.machine()])
