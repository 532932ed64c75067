"""What the cache holds, and the removal of what is no longer used."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from runner import locks
from runner.stacks import cache

# Only these, since QUALIFY_CACHE may name a folder that holds other things too.
_KINDS = (
    *("environments", "overlays", "images", "image-state", "image-listings", "image-digests"),
    *("wheels", "locks", "bundles"),
)
_KINDS_OF_RUNS = ("weights", "results")
_UNMARKED = ("scratch", "bytecode")  # their folders have no lock, so only age shows that one is abandoned
_SHOWN_PACKAGES = ("deepspeed", "transformers", "torch")
_DAY_S = 86_400


@dataclass(frozen=True)
class CacheEntry:
    """One folder of the cache, as the `cache` command lists and prunes it."""

    folder: Path

    @property
    def kind(self) -> str:
        """What sort of entry it is, such as "environments"."""
        return self.folder.parent.name

    @property
    def whole(self) -> bool:
        """Whether it was filled to the end."""
        return self.kind in _UNMARKED or (self.folder / cache.READY).exists()

    @property
    def idle_days(self) -> float:
        """The days since it was last used."""
        for path in (self.folder / cache.READY, self.folder):
            with contextlib.suppress(OSError):
                return max(0.0, time.time() - path.stat().st_mtime) / _DAY_S
        return 0.0

    @property
    def holds(self) -> str:
        """A few words on its content: its main packages, or else its wheel or image file."""
        if not self.whole:
            return "a build that is not finished"
        names = []
        for package in _SHOWN_PACKAGES:
            names += [
                info.stem.replace("-", " ", 1) for info in self.folder.glob(f"venv/lib/*/*/{package}-*.dist-info")
            ]
        if not names:
            names = [path.name for pattern in ("*.whl", "image.*") for path in self.folder.glob(pattern)]
        return ", ".join(names)

    def size(self, counted: set[int]) -> int:
        """Add up the bytes of files whose inodes are not in `counted`, and add those. Environments share most files."""
        total = 0
        for parent, _, names in os.walk(self.folder):
            for name in names:
                with contextlib.suppress(OSError):
                    if (status := os.lstat(f"{parent}/{name}")).st_ino not in counted:
                        counted.add(status.st_ino)
                        total += status.st_size
        return total

    def is_due(self, days: float) -> bool:
        """Tell whether to prune it: it is unfinished, or has not been used for `days`."""
        shortest_days = 1 if self.kind in _UNMARKED else 0  # with no lock, a young folder may still be in use
        return not self.whole or self.idle_days >= max(days, shortest_days)

    @contextlib.contextmanager
    def unused(self) -> Iterator[bool]:
        """Yield whether no command builds or uses it. If so, none can begin to build it inside the `with` block."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(locks.held(cache.lock_of(self.folder), wait_s=0))
                with contextlib.suppress(FileNotFoundError):
                    marker = stack.enter_context((self.folder / cache.READY).open("r+"))
                    if locks.flock(marker.fileno(), fcntl.LOCK_EX) is False:
                        raise locks.BusyError(self.folder)
                free = True
            except (locks.BusyError, PermissionError):
                free = False
            yield free

    def remove(self) -> None:
        """Delete the entry."""
        (self.folder / cache.READY).unlink(missing_ok=True)  # first, so that a removal that is broken off is a miss
        shutil.rmtree(self.folder, ignore_errors=True)


def entries() -> list[CacheEntry]:
    """List the cache's entries by kind, and within a kind the most recently used first."""
    all_entries = []
    for kind in (*_KINDS, *_KINDS_OF_RUNS, *_UNMARKED):
        of_kind = [
            CacheEntry(path) for path in (cache.root() / kind).glob("*") if path.is_dir() and not path.is_symlink()
        ]
        all_entries += sorted(of_kind, key=lambda entry: entry.idle_days)
    return all_entries
