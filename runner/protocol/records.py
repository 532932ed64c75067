"""Writes one rank's records as JSON Lines, and sends heartbeats to its parent process."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from . import columns
from .files import atomic_replace

HEARTBEAT_ALIVE = b"."
HEARTBEAT_STEP = b"s"
HEARTBEAT_SLOW = b"l"
_HEARTBEAT_GAP_S = 0.2
_MOST_RECORDS_AS_TEXT = 1000  # beyond this, reading them would take longer than judging them
_VALUES = b'{"kind": "values",'


class Recorder:
    """Appends to one rank's file. store/collect.py reads it back."""

    def __init__(self, path: Path, heartbeat_fd: int) -> None:
        self._path = path
        self._file = path.open("ab")
        self._heartbeat_fd = heartbeat_fd
        self._written = self._checksum = 0
        self._failure: OSError | None = None
        self._mode = b""  # the last HEARTBEAT_STEP or HEARTBEAT_SLOW
        self._last_heartbeat = 0.0

    def write(self, kind: str, **fields: Any) -> None:
        """Appends one record."""
        self._append(_line({"kind": kind, **fields}))

    def _append(self, line: bytes) -> None:
        """After one failure every write fails, so that no `except` on the way can leave a gap in whole records."""
        if self._failure:
            raise self._failure
        try:
            self._file.write(line)
            self._file.flush()
        except OSError as error:
            self._failure = error
            raise
        self._written += 1
        self._checksum = zlib.crc32(line, self._checksum)
        self.alive()

    def write_curve(self, measure: str, steps: Sequence[int], values: Sequence[float]) -> None:
        """Appends a whole curve as one record. A long log would take seconds to write and to read as text."""
        stored_steps = columns.stored_steps(steps)
        start = json.dumps({"kind": "curve", "measure": measure, "steps": stored_steps}).removesuffix("}")
        # Base64 needs no escaping, and json.dumps would take longer to find that out than all the rest.
        self._append(b"".join([start.encode(), b', "values": "', columns.packed("d", values), b'"}\n']))

    @contextlib.contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        """Names work between steps, for the account of a crash. Until the next step, silence may last longer."""
        self.write("facts", doing=activity)
        self._send_heartbeat(HEARTBEAT_SLOW)
        yield
        self.write("facts", doing=None)

    def end(self) -> None:
        """Writes the last record, with the count and checksum of the others."""
        self.write("end", records=self._written, crc32=self._checksum)
        if self._written > _MOST_RECORDS_AS_TEXT:
            self._rewrite_as_columns()

    def _rewrite_as_columns(self) -> None:
        """Until now each step's values were written at once, so that a crash would lose none."""
        content = self._path.read_bytes()
        if zlib.crc32(content) != self._checksum:  # a new checksum must not hide the damage
            return
        lines = content.splitlines(keepends=True)[:-1]
        of_values = [json.loads(line) for line in lines if line.startswith(_VALUES)]
        lines = [line for line in lines if not line.startswith(_VALUES)]
        lines.append(_line({"kind": "columns", "columns": columns.from_records(of_values)}))
        content = b"".join(lines)
        with atomic_replace(self._path) as partial:
            partial.write_bytes(content + _line({"kind": "end", "records": len(lines), "crc32": zlib.crc32(content)}))

    def alive(self) -> None:
        """Tells the parent that this rank is making progress."""
        self._send_heartbeat(HEARTBEAT_ALIVE)

    def stepped(self) -> None:
        """Tells the parent that a step has ended. From here on, silence is held to the limit for a step."""
        self._send_heartbeat(HEARTBEAT_STEP)

    def _send_heartbeat(self, kind: bytes) -> None:
        """Each wakes the parent, which may share a core with this rank, so one that changes nothing is seldom sent."""
        changes_mode = kind not in (HEARTBEAT_ALIVE, self._mode)
        if changes_mode or time.monotonic() - self._last_heartbeat > _HEARTBEAT_GAP_S:
            os.write(self._heartbeat_fd, kind)
            self._last_heartbeat = time.monotonic()
        if changes_mode:
            self._mode = kind


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(_as_strict_json(record), allow_nan=False).encode() + b"\n"


def _as_strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they travel as the text that `float` reads back."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: _as_strict_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_as_strict_json(item) for item in value]
    return value
