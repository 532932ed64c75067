"""How much of the host's memory this process holds."""

from __future__ import annotations

import ctypes
import functools
import re
import sys
from pathlib import Path
from typing import Any

_A_SMALL_OBJECT = 64  # bytes. Python keeps these in arenas of its own, and tells only their count


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in ("arena", "ordblks", "smblks", "hblks", "mapped", "usmblks", "fsmblks", "used", "free", "keepcost")
    )


def in_use() -> int | None:
    """As glibc's allocator counts it. The resident size moves by megabytes for no reason, and would hide a leak."""
    if (ask := _mallinfo()) is None:
        return None
    told = ask()
    return int(told.used + told.mapped) + _A_SMALL_OBJECT * sys.getallocatedblocks()


def resident() -> tuple[int, int]:
    """Now, and at the most."""
    sizes = dict(re.findall(r"^(VmRSS|VmHWM):\s*(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE))
    return 1024 * int(sizes["VmRSS"]), 1024 * int(sizes.get("VmHWM", sizes["VmRSS"]))


@functools.cache
def _mallinfo() -> Any:
    """None before glibc 2.33, or where another allocator has taken its place."""
    ask = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if ask is None:
        return None
    ask.restype = _Mallinfo
    return ask if ask().used > 1 << 20 else None
