"""What the kernel says of this machine and its processes."""

from __future__ import annotations

import platform
from pathlib import Path

_EXITING = 0x4  # among a process's flags


def machine_id() -> str:
    """The same in every container of one host, unlike its name."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text()[:8] if boot.exists() else platform.node()


def is_stopped(pid: int) -> bool:
    return _status(pid)[0] in ("T", "t")


def is_dying(pid: int) -> bool:
    """Its sockets close before it can be reaped, so its peers may be seen to fail first."""
    state, flags = _status(pid)
    return state == "Z" or bool(flags & _EXITING)


def with_variable(name: str, value: str) -> list[int]:
    """Those that were started with it."""
    wanted = f"{name}={value}".encode()
    return [pid for pid in _all() if wanted in _read(Path(f"/proc/{pid}/environ")).split(b"\0")]


def descendants(pid: int) -> list[int]:
    """It, and all below it."""
    parents = {one: int(fields[1]) for one in _all() if (fields := _stat(one))}
    found = [pid]
    for member in found:
        found += [one for one, parent in parents.items() if parent == member and one not in found]
    return found


def has_a_parked_torch_thread(pid: int) -> bool:
    """A recent Python that is exiting parks, in pause(), each thread that asks for the GIL."""
    try:
        threads = list(Path(f"/proc/{pid}/task").iterdir())
    except OSError:
        return False
    return any(_read(one / "comm").startswith(b"pt_") and b"pause" in _read(one / "wchan") for one in threads)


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
