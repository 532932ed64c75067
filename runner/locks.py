"""Locks on files that several machines may share. Unlike filelock's, they leave no file behind.

Where flock does not reach between machines, the holder's name in the file does, for as long as it is kept fresh.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import math
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from runner.protocol import process_table

STALE_S = 60.0
_REFRESH_S = 10.0
_RETRY_S = 0.05
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class BusyError(Exception):
    """Another process holds the lock."""


@contextlib.contextmanager
def held(path: Path, wait_s: float = math.inf) -> Iterator[None]:
    deadline = time.monotonic() + wait_s
    while (descriptor := _take(path)) is None:
        if time.monotonic() >= deadline:
            raise BusyError(path)
        time.sleep(_RETRY_S)
    released = threading.Event()
    refreshing = threading.Thread(target=_refresh, args=(descriptor, released), daemon=True)
    try:
        refreshing.start()
        yield
    finally:
        released.set()
        with contextlib.suppress(OSError):
            if _is_at(path, descriptor):
                path.unlink()
        refreshing.join()
        os.close(descriptor)


def is_held(path: Path) -> bool:
    """Writes nothing."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        return not _is_free(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)


def flock(descriptor: int, kind: int) -> bool | None:
    """Whether it was granted at once. None on a file system that has no such locks."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return None
    return True


def _take(path: Path) -> int | None:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    if not (_is_free(descriptor, fcntl.LOCK_EX) and _is_at(path, descriptor)):  # its last holder has removed it
        os.close(descriptor)
        return None
    with contextlib.suppress(OSError):  # on a full disk, flock still holds
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"{process_table.machine_id()} {os.getpid()}".encode())
        os.fsync(descriptor)
    return descriptor


def _is_free(descriptor: int, kind: int) -> bool:
    if (granted := flock(descriptor, kind)) is False:
        return False
    machine, _, pid = os.pread(descriptor, 200, 0).decode(errors="replace").rpartition(" ")
    if not pid.isdecimal() or abs(time.time() - os.fstat(descriptor).st_mtime) > STALE_S:
        return True
    return machine == process_table.machine_id() and (
        granted or process_table.is_dying(int(pid)) or not Path("/proc", pid).exists()
    )


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.lstat(), os.fstat(descriptor))
    except OSError:
        return False


def _refresh(descriptor: int, released: threading.Event) -> None:
    while not released.wait(_REFRESH_S):
        with contextlib.suppress(OSError):
            os.utime(descriptor)
