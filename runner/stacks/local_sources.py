"""Wheels and checkouts on this machine become wheels in the cache, filed by content, so an edit is a new build."""

from __future__ import annotations

import hashlib
import shutil
import subprocess
import tempfile
from pathlib import Path

from runner.config.record import digest
from runner.stacks import cache
from runner.stacks.installer import Installer

_BY_PRODUCTS = (".git", ".venv", "__pycache__")


def content_digest(path: Path) -> str:
    """Hash a file, or the source files of a checkout."""
    if path.is_file():
        return digest([path.name, file_digest(path)])
    return digest({str(name): file_digest(path / name) for name in _source_files(path)})


def is_cached(path: Path) -> bool:
    """Tell whether a path lies inside the cache."""
    return path.is_relative_to(cache.root())


def wheel(path: Path, installer: Installer) -> Path:
    """Return the cached wheel of a local wheel, sdist or checkout, building it if need be."""

    def fill(folder: Path) -> None:
        if path.suffix == ".whl" and path.is_file():
            shutil.copy(path, folder)
            return
        with tempfile.TemporaryDirectory() as scratch:
            installer.build_wheel(path if path.is_file() else _copy_checkout(path, Path(scratch, "source")), folder)

    key = content_digest(path) if path.suffix == ".whl" else digest([content_digest(path), installer.python])
    return next(cache.ensure("wheels", key, fill).glob("*.whl"))


def _copy_checkout(checkout: Path, copy: Path) -> Path:
    """A build writes into its source tree, which must never be the user's."""
    if (checkout / ".git").exists():  # some builds ask git for their version
        _git(checkout, "clone", "--shared", "--no-checkout", ".", str(copy))
        _git(copy, "reset")
    for name in _source_files(checkout):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(checkout / name, copy / name, follow_symlinks=False)
    return copy


def _source_files(folder: Path) -> list[Path]:
    listed = _git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if not (folder / ".git").exists() or not listed:
        names = [path.relative_to(folder) for path in folder.rglob("*")]
    else:
        names = [Path(name) for name in listed.split("\0") if name]
        submodules = [name for name in names if (folder / name).is_dir() and not (folder / name).is_symlink()]
        names += [name / inner for name in submodules for inner in _source_files(folder / name)]
    return sorted(
        name
        for name in set(names)
        if ((folder / name).is_file() or (folder / name).is_symlink())
        and name.parts[0] != "build"
        and not any(part in _BY_PRODUCTS or part.endswith(".egg-info") for part in name.parts)
    )


def file_digest(path: Path) -> str:
    """Return a file's sha256, or the target of a link that leads to no file."""
    if not path.is_file():
        return str(path.readlink())
    content = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            content.update(block)
    return content.hexdigest()


def _git(folder: Path, *arguments: str) -> str:
    """Its output, or nothing where the folder is no repository."""
    try:
        result = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, errors="surrogateescape")
    except OSError:
        return ""
    return result.stdout if result.returncode == 0 else ""
