"""Keeps the log of a rank that prints without end from filling the disk."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_KEPT_BYTES = 16 << 20  # at each end
_MOST_BYTES = 4 * _KEPT_BYTES
_GAP = b"\n[The runner has cut out a part of this log, for its size.]\n"


def truncate(log: Path) -> None:
    """Cuts the middle out of a log that is too large, between lines if it can. The rank goes on at the new end."""
    with contextlib.suppress(OSError):
        if log.stat().st_size <= _MOST_BYTES:
            return
        with log.open("a+b") as file:
            file.seek(0)
            head = file.read(_KEPT_BYTES).rfind(b"\n")
            file.seek(-_KEPT_BYTES, os.SEEK_END)
            tail = file.read(_KEPT_BYTES)
            file.truncate(head if head > 0 else _KEPT_BYTES)
            file.write(_GAP + tail[tail.find(b"\n") + 1 :])
