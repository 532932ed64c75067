"""What the kernel says of this machine and its processes."""

from __future__ import annotations

import platform
from pathlib import Path

_EXITING = 0x4  # among a process's flags


def machine() -> str:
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
    processes = (path for path in Path("/proc").iterdir() if path.name.isdigit())
    return [int(path.name) for path in processes if wanted in _read(path / "environ").split(b"\0")]


def _status(pid: int) -> tuple[str, int]:
    fields = _read(Path(f"/proc/{pid}/stat")).rpartition(b")")[2].split()
    return (fields[0].decode(), int(fields[6])) if fields else ("", 0)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:  # gone meanwhile, or another user's
        return b""
