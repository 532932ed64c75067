"""What the kernel says of this machine and its processes."""

from __future__ import annotations

import os
import platform
from pathlib import Path

_EXITING = 0x4  # among a process's flags


def machine_id() -> str:
    """An id that is the same in every container of one host, unlike the host name."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text()[:8] if boot.exists() else platform.node()


def current_core() -> int:
    """The core on which the main thread of this process last ran."""
    return int(_stat(os.getpid())[36])


def context_switches(thread: int) -> list[bytes]:
    """The counts of one of this process's threads, by its native id. They change whenever it has run."""
    return [line for line in _read(Path(f"/proc/self/task/{thread}/status")).splitlines() if b"ctxt_switches" in line]


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped the process."""
    return _status(pid)[0] in ("T", "t")


def is_dying(pid: int) -> bool:
    """Whether the process has begun to exit. Its sockets close then, so its peers may be seen to fail first."""
    state, flags = _status(pid)
    return state == "Z" or bool(flags & _EXITING)


def with_variable(name: str, value: str) -> list[int]:
    """The processes that were started with that environment variable."""
    wanted = f"{name}={value}".encode()
    return [pid for pid in _all() if wanted in _read(Path(f"/proc/{pid}/environ")).split(b"\0")]


def descendants(pid: int) -> list[int]:
    """The process, and all below it."""
    parents = {child: int(fields[1]) for child in _all() if (fields := _stat(child))}
    found = [pid]
    for member in found:
        found += [child for child, parent in parents.items() if parent == member and child not in found]
    return found


def has_a_parked_torch_thread(pid: int) -> bool:
    """Whether one of torch's threads is in pause(), where an exiting Python parks threads that ask for the GIL."""
    try:
        threads = list(Path(f"/proc/{pid}/task").iterdir())
    except OSError:
        return False
    return any(_read(thread / "comm").startswith(b"pt_") and b"pause" in _read(thread / "wchan") for thread in threads)


def _all() -> list[int]:
    return [int(path.name) for path in Path("/proc").iterdir() if path.name.isdigit()]


def _stat(pid: int) -> list[bytes]:
    return _read(Path(f"/proc/{pid}/stat")).rpartition(b")")[2].split()


def _status(pid: int) -> tuple[str, int]:
    return (fields[0].decode(), int(fields[6])) if (fields := _stat(pid)) else ("", 0)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:  # gone meanwhile, or another user's
        return b""
