"""How much of the host's memory this process holds."""

from __future__ import annotations

import ctypes
import functools
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

_SMALL_OBJECT_BYTES = 64  # Python keeps small objects in arenas of its own, and reports only their count


class MemoryUse(NamedTuple):
    """In bytes."""

    current: int
    peak: int


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in ("arena", "ordblks", "smblks", "hblks", "mapped", "usmblks", "fsmblks", "used", "free", "keepcost")
    )


def in_use() -> int | None:
    """The bytes allocated, as glibc counts them, or None where it cannot say.

    The resident size moves by megabytes for no reason, and would hide a leak.
    """
    mallinfo = _find_mallinfo()
    if mallinfo is None:
        return None
    heap = mallinfo()
    return int(heap.used + heap.mapped) + _SMALL_OBJECT_BYTES * sys.getallocatedblocks()


def resident() -> MemoryUse:
    """The resident set size."""
    sizes = _status()
    return MemoryUse(sizes["VmRSS"], sizes.get("VmHWM", sizes["VmRSS"]))


def private_peak() -> int:
    """The peak resident size, without the libraries and data sets that are mapped from files."""
    return resident().peak - _status().get("RssFile", 0)


def _status() -> dict[str, int]:
    sizes = re.findall(r"^(\w+):\s*(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    return {name: 1024 * int(size) for name, size in sizes}


@functools.cache
def _find_mallinfo() -> Any:
    """glibc's `mallinfo2`. None before glibc 2.33, or where another allocator has taken its place."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        return None
    mallinfo.restype = _Mallinfo
    return mallinfo if mallinfo().used > 1 << 20 else None
