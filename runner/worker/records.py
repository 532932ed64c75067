"""One rank's records, as JSON Lines, and its pulse to the process that watches it."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PULSE_ALIVE = b"."
PULSE_STEP = b"s"
PULSE_SLOW = b"l"
_PULSE_GAP_S = 0.2


class Recorder:
    def __init__(self, path: Path, pulse_fd: int) -> None:
        self._file = path.open("a", encoding="utf-8")
        self._pulse_fd = pulse_fd
        self._written = 0
        self._phase, self._pulsed = b"", 0.0

    def write(self, kind: str, **fields: Any) -> None:
        self._file.write(json.dumps({"kind": kind, **_strict(fields)}, allow_nan=False) + "\n")
        self._file.flush()
        self._written += 1
        self.alive()

    @contextlib.contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        """Names work between steps, for the account of a crash. Until the next step, silence may last longer."""
        self.write("facts", doing=activity)
        self._pulse(PULSE_SLOW)
        yield
        self.write("facts", doing=None)

    def end(self) -> None:
        self.write("end", records=self._written)

    def alive(self) -> None:
        self._pulse(PULSE_ALIVE)

    def stepped(self) -> None:
        """From here on, silence is held to the limit for a step."""
        self._pulse(PULSE_STEP)

    def _pulse(self, kind: bytes) -> None:
        """Each wakes the parent, which may share a core with this rank, so one that is no news is seldom sent."""
        is_news = kind not in (PULSE_ALIVE, self._phase)
        if is_news or time.monotonic() - self._pulsed > _PULSE_GAP_S:
            os.write(self._pulse_fd, kind)
            self._phase, self._pulsed = kind if is_news else self._phase, time.monotonic()


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they travel as the text that `float` reads back."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(item) for item in value]
    return value
