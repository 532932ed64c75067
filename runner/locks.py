"""File locks that work between machines. Unlike filelock's, they leave no file behind.

Some shared file systems do not carry flock between machines. So the holder also writes its machine and pid into the
file, and keeps the file's modification time fresh. A file older than STALE_S has no holder.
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
    """Hold the lock at `path` for the length of a `with` block, and then delete the file.

    Waits up to `wait_s` seconds for another holder, then raises BusyError. Raises OSError if the file cannot be
    created.
    """
    deadline = time.monotonic() + wait_s
    while (descriptor := _try_to_acquire(path)) is None:
        if time.monotonic() >= deadline:
            raise BusyError(path)
        time.sleep(_RETRY_S)
    released = threading.Event()
    refresher = threading.Thread(target=_keep_fresh, args=(descriptor, released), daemon=True)
    try:
        refresher.start()
        yield
    finally:
        released.set()
        with contextlib.suppress(OSError):
            if _is_same_file(path, descriptor):
                path.unlink()
        refresher.join()
        os.close(descriptor)


def is_held(path: Path) -> bool:
    """Tell whether any process holds the lock, without writing anything."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        return not _is_free(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)


def flock(descriptor: int, kind: int) -> bool | None:
    """Try to flock an open file without waiting. `kind` is fcntl.LOCK_SH or fcntl.LOCK_EX.

    Returns whether the lock was granted, or None if the file system does not support flock.
    """
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return None
    return True


def _try_to_acquire(path: Path) -> int | None:
    """Return the descriptor of the locked file, or None if the lock is not available yet."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    # The last holder may have deleted the file since we opened it.
    if not (_is_free(descriptor, fcntl.LOCK_EX) and _is_same_file(path, descriptor)):
        os.close(descriptor)
        return None
    with contextlib.suppress(OSError):  # on a full disk, flock still holds
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"{process_table.machine_id()} {os.getpid()}".encode())
        os.fsync(descriptor)
    return descriptor


def _is_free(descriptor: int, kind: int) -> bool:
    granted = flock(descriptor, kind)
    if granted is False:
        return False
    machine, _, pid = os.pread(descriptor, 200, 0).decode(errors="replace").rpartition(" ")
    if not pid.isdecimal():
        return True
    if abs(time.time() - os.fstat(descriptor).st_mtime) > STALE_S:
        return True
    if machine != process_table.machine_id():
        return False
    if granted:  # flock is reliable within one machine, so the holder has died
        return True
    return process_table.is_dying(int(pid)) or not Path("/proc", pid).exists()


def _is_same_file(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.lstat(), os.fstat(descriptor))
    except OSError:
        return False


def _keep_fresh(descriptor: int, released: threading.Event) -> None:
    while not released.wait(_REFRESH_S):
        with contextlib.suppress(OSError):
            os.utime(descriptor)
