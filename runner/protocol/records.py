"""One rank's records, as JSON Lines, and its pulse to the process that watches it."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HEARTBEAT_ALIVE = b"."
HEARTBEAT_STEP = b"s"
HEARTBEAT_SLOW = b"l"
_HEARTBEAT_GAP_S = 0.2


class Recorder:
    def __init__(self, path: Path, heartbeat_fd: int) -> None:
        self._file = path.open("ab")
        self._heartbeat_fd = heartbeat_fd
        self._written = self._checksum = 0
        self._failure: OSError | None = None
        self._phase, self._last_heartbeat = b"", 0.0

    def write(self, kind: str, **fields: Any) -> None:
        """After one failure every write fails, so that no `except` on the way can leave a gap in whole records."""
        if self._failure:
            raise self._failure
        line = json.dumps({"kind": kind, **_strict(fields)}, allow_nan=False).encode() + b"\n"
        try:
            self._file.write(line)
            self._file.flush()
        except OSError as error:
            self._failure = error
            raise
        self._written, self._checksum = self._written + 1, zlib.crc32(line, self._checksum)
        self.alive()

    @contextlib.contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        """Names work between steps, for the account of a crash. Until the next step, silence may last longer."""
        self.write("facts", doing=activity)
        self._send_heartbeat(HEARTBEAT_SLOW)
        yield
        self.write("facts", doing=None)

    def end(self) -> None:
        self.write("end", records=self._written, crc32=self._checksum)

    def alive(self) -> None:
        self._send_heartbeat(HEARTBEAT_ALIVE)

    def stepped(self) -> None:
        """From here on, silence is held to the limit for a step."""
        self._send_heartbeat(HEARTBEAT_STEP)

    def _send_heartbeat(self, kind: bytes) -> None:
        """Each wakes the parent, which may share a core with this rank, so one that is no news is seldom sent."""
        is_news = kind not in (HEARTBEAT_ALIVE, self._phase)
        if is_news or time.monotonic() - self._last_heartbeat > _HEARTBEAT_GAP_S:
            os.write(self._heartbeat_fd, kind)
            self._phase, self._last_heartbeat = kind if is_news else self._phase, time.monotonic()


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they travel as the text that `float` reads back."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(item) for item in value]
    return value
