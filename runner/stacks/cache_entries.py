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
_KINDS = ("environments", "overlays", "images", "image-state", "image-listings", "image-digests", "wheels")
_KINDS_OF_RUNS = ("weights", "results")
_UNMARKED = ("scratch", "bytecode")  # their folders have no lock, so only age shows that one is abandoned
_TELLING = ("deepspeed", "transformers", "torch")
_DAY_S = 86_400


@dataclass(frozen=True)
class CacheEntry:
    folder: Path

    @property
    def kind(self) -> str:
        return self.folder.parent.name

    @property
    def whole(self) -> bool:
        return self.kind in _UNMARKED or (self.folder / cache.READY).exists()

    @property
    def idle_days(self) -> float:
        for path in (self.folder / cache.READY, self.folder):
            with contextlib.suppress(OSError):
                return max(0.0, time.time() - path.stat().st_mtime) / _DAY_S
        return 0.0

    @property
    def holds(self) -> str:
        if not self.whole:
            return "a build that is not finished"
        packages = [one for name in _TELLING for one in self.folder.glob(f"venv/lib/*/*/{name}-*.dist-info")]
        return ", ".join(one.stem.replace("-", " ", 1) for one in packages) or ", ".join(
            path.name for form in ("*.whl", "image.*") for path in self.folder.glob(form)
        )

    def size(self, counted: set[int]) -> int:
        """Of the files that are not in `counted` yet, since environments share most of theirs."""
        total = 0
        for parent, _, names in os.walk(self.folder):
            for name in names:
                with contextlib.suppress(OSError):
                    if (status := os.lstat(f"{parent}/{name}")).st_ino not in counted:
                        counted.add(status.st_ino)
                        total += status.st_size
        return total

    def is_due(self, days: float) -> bool:
        return not self.whole or self.idle_days >= max(days, self.kind in _UNMARKED)

    @contextlib.contextmanager
    def unused(self) -> Iterator[bool]:
        """Whether no command builds or uses it. If so, none can begin to build it meanwhile."""
        with contextlib.ExitStack() as holding:
            try:
                holding.enter_context(locks.held(cache.lock_of(self.folder), wait_s=0))
                with contextlib.suppress(FileNotFoundError):
                    marker = holding.enter_context((self.folder / cache.READY).open("r+"))
                    if locks.flock(marker.fileno(), fcntl.LOCK_EX) is False:
                        raise locks.BusyError(self.folder)
                free = True
            except (locks.BusyError, PermissionError):
                free = False
            yield free

    def remove(self) -> None:
        (self.folder / cache.READY).unlink(missing_ok=True)  # first, so that a removal that is broken off is a miss
        shutil.rmtree(self.folder, ignore_errors=True)


def entries() -> list[CacheEntry]:
    """By kind, and then the latest used first."""
    found = []
    for kind in (*_KINDS, *_KINDS_OF_RUNS, *_UNMARKED):
        own = [CacheEntry(path) for path in (cache.root() / kind).glob("*") if path.is_dir() and not path.is_symlink()]
        found += sorted(own, key=lambda entry: entry.idle_days)
    return found
