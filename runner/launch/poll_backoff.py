"""How often a scheduler is asked: often just after a change, and seldom after a long quiet."""

from __future__ import annotations

import time

LEAST_GAP_S = 1.0


class PollBackoff:
    def __init__(self, longest_gap_s: float) -> None:
        self._longest_gap_s = longest_gap_s
        self._changed, self._next = time.monotonic(), 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    def asked(self, changed: bool) -> None:
        now = time.monotonic()
        self._changed = now if changed else self._changed
        self._next = now + min(self._longest_gap_s, max(LEAST_GAP_S, (now - self._changed) / 10))

    def hurry(self) -> None:
        self._changed, self._next = time.monotonic(), 0.0
