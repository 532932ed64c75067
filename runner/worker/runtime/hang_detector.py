"""Decides from the ranks' heartbeats when silence means a hang."""

from __future__ import annotations

import time

from ...protocol.records import HEARTBEAT_SLOW, HEARTBEAT_STEP

_SLOWDOWN_ALLOWED = 10  # a step may take this many times the longest silence between steps so far
_SUSPENDED_AFTER_S = 3.0  # `tick` is called many times a second, so a longer gap means that the job was suspended


class HangDetector:
    """Allows `step_limit_s` of silence between steps, and `start_limit_s` while the ranks load, save or evaluate."""

    def __init__(self, start_limit_s: float, step_limit_s: float) -> None:
        self.suspended_s = 0.0
        self._start_limit_s = start_limit_s
        self._step_limit_s = step_limit_s
        self._last_heartbeat = self._last_tick = time.monotonic()
        self._is_stepping = False
        self._longest_silence_s = 0.0

    def tick(self) -> None:
        """Call it at every poll. Time for which the whole job was suspended does not count as silence."""
        now = time.monotonic()
        gap = now - self._last_tick
        self._last_tick = now
        if gap > _SUSPENDED_AFTER_S:
            self._last_heartbeat += gap
            self.suspended_s += gap

    def received(self, heartbeats: bytes) -> None:
        """Takes what one rank has written to its pipe since the last call."""
        last_step = heartbeats.rfind(HEARTBEAT_STEP)
        last_slow = heartbeats.rfind(HEARTBEAT_SLOW)
        if self._is_stepping or last_step >= 0:
            self._longest_silence_s = max(self._longest_silence_s, self.silent_s())
        if last_step >= 0 or last_slow >= 0:
            self._is_stepping = last_step > last_slow
        self._last_heartbeat = time.monotonic()

    def silent_s(self) -> float:
        """The time since any rank's last heartbeat."""
        return time.monotonic() - self._last_heartbeat

    def has_hung(self) -> bool:
        """Whether the silence has outlasted the limit that applies now."""
        if self._is_stepping:
            return self.silent_s() > max(self._step_limit_s, _SLOWDOWN_ALLOWED * self._longest_silence_s)
        return self.silent_s() > self._start_limit_s
