"""The cache on disk: folders named by their content, safe to fill from several processes at once."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from runner import locks
from runner.errors import UsageError

READY = ".ready"  # marks an entry as whole. Its date is that of the last use
_NOT_USED_IN_PLACE = ("results", "weights", "locks")  # the kinds that no job reads in place
_in_use: dict[Path, int] = {}


def root() -> Path:
    """Return the cache's folder: QUALIFY_CACHE, or else qualify/ in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qualify"
    return Path(os.environ.get("QUALIFY_CACHE") or default).expanduser().absolute()


def scratch() -> Path:
    """Return a folder for temporary files on the cache's file system, where uv can link files and not copy them."""
    folder = root() / "scratch"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def find(kind: str, key: str) -> Path | None:
    """Return a complete entry's folder and mark it as used, or None if there is no such entry."""
    folder = root() / kind / key
    with contextlib.suppress(OSError):  # it is not there, or is another user's
        if kind not in _NOT_USED_IN_PLACE:
            _mark_in_use(folder / READY)
        os.utime(folder / READY)
    return folder if (folder / READY).exists() else None


def entries(kind: str) -> list[Path]:
    """List the folders of the complete entries of one kind."""
    return [marker.parent for marker in (root() / kind).glob(f"*/{READY}")]


def lock_of(folder: Path) -> Path:
    """Return the lock file that is held while an entry is filled or removed."""
    return folder.with_name(f"{folder.name}.lock")


def ensure(kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """Return an entry's folder, calling `fill` on it first if the entry is missing or was left unfinished.

    It is filled in place, since an environment cannot be moved. Raises UsageError if the cache cannot be written.
    """
    folder = root() / kind / key
    if find(kind, key):
        if lock_of(folder).exists():  # its builder was killed at the very end. Taking the lock removes the file
            with contextlib.suppress(locks.BusyError, OSError), locks.held(lock_of(folder), wait_s=0):
                pass
        return folder
    with contextlib.ExitStack() as stack:
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locks.held(lock_of(folder)))
        except OSError as error:
            raise UsageError(f"The cache {root()} cannot be written ({error.strerror}). Set QUALIFY_CACHE.") from None
        if not find(kind, key):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(exist_ok=True)
            fill(folder)
            (folder / READY).touch()
            find(kind, key)
    return folder


def _mark_in_use(marker: Path) -> None:
    """Hold a shared lock until this process ends, so that the entry is not pruned while its jobs run."""
    descriptor = os.open(marker, os.O_RDONLY)
    locks.flock(descriptor, fcntl.LOCK_SH)
    if marker in _in_use:
        os.close(_in_use[marker])
    _in_use[marker] = descriptor
