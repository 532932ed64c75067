"""The cache on disk: folders named by their content, safe to fill from several processes at once."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock

from runner.errors import UsageError

_READY = ".ready"


def root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qualify"
    return Path(os.environ.get("QUALIFY_CACHE") or default).expanduser().absolute()


def scratch() -> Path:
    """On the cache's file system, where uv can link files and not copy them."""
    folder = root() / "scratch"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def find(kind: str, key: str) -> Path | None:
    folder = root() / kind / key
    return folder if (folder / _READY).exists() else None


def entries(kind: str) -> list[Path]:
    return [marker.parent for marker in (root() / kind).glob(f"*/{_READY}")]


def ensure(kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """Filled in place, since an environment cannot be moved. One that was broken off is begun again."""
    if found := find(kind, key):
        return found
    folder = root() / kind / key
    lock = filelock.FileLock(folder.with_name(f"{key}.lock"))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise UsageError(f"The cache {root()} cannot be written ({error.strerror}). Set QUALIFY_CACHE.") from None
    try:
        if not find(kind, key):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            (folder / _READY).touch()
    finally:
        lock.release()
    return folder
