"""Limits how often a cluster is polled."""

from __future__ import annotations

import time

SHORTEST_GAP_S = 1.0


class PollBackoff:
    """Spaces out polls: often just after a change, and less often the longer nothing changes."""

    def __init__(self, longest_gap_s: float) -> None:
        self._longest_gap_s = longest_gap_s
        self._last_change = time.monotonic()
        self._next_poll = 0.0

    def is_due(self) -> bool:
        """Tell whether it is time to poll again."""
        return time.monotonic() >= self._next_poll

    def record_poll(self, changed: bool) -> None:
        """Schedule the next poll, after a tenth of the time since the last change."""
        now = time.monotonic()
        if changed:
            self._last_change = now
        gap_s = max(SHORTEST_GAP_S, (now - self._last_change) / 10)
        self._next_poll = now + min(self._longest_gap_s, gap_s)

    def reset(self) -> None:
        """Make the next poll due at once, and the following ones frequent."""
        self._last_change = time.monotonic()
        self._next_poll = 0.0
