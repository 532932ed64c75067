"""Holds one of a GPU's streams back in each step, so that another which fails to wait for it runs ahead.

A healthy library gets the same results however late a stream is. Without a delay, a tiny model's kernels end before
the host has queued the next, and no race can show.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_CYCLES = 4_000_000  # about 2 ms, in which the host queues a few layers' kernels
_DELAYED_STEPS = 24  # several turns for each stream, after which a long job goes on at its own speed


class StreamDelays:
    """Queues an idle kernel each time that a library switches to the stream whose turn it is.

    The first step delays every stream but the one that computes, which also finds them. From then on the turn goes
    round, beginning with the one that computes.
    """

    def __init__(self, report_progress: Callable[[], None]) -> None:
        self.side_streams: list[Any] = []  # in the order of their first use
        self._report_progress = report_progress
        self._compute_stream = torch.cuda.current_stream()
        self._set_stream = torch.cuda.set_stream
        self._turn = 0

    def next_turn(self) -> None:
        """Call it as each step begins."""
        torch.cuda.set_stream = self._set_and_delay  # `with torch.cuda.stream(...)` calls it on entry and on exit
        self._turn += 1
        self.delay_if_its_turn()

    def delay_if_its_turn(self) -> None:
        """Delays the current stream, if this step is its turn."""
        stream = torch.cuda.current_stream()
        if stream != self._compute_stream and stream not in self.side_streams:
            self.side_streams.append(stream)
        if stream in self._streams_to_delay():
            torch.cuda._sleep(_CYCLES)
            self._report_progress()  # a deep model's delays add up, and must not read as a hang

    def stop(self) -> None:
        """Delays nothing further."""
        torch.cuda.set_stream = self._set_stream

    def _set_and_delay(self, stream: Any) -> None:
        self._set_stream(stream)
        self.delay_if_its_turn()

    def _streams_to_delay(self) -> list[Any]:
        if self._turn > _DELAYED_STEPS:
            return []
        if self._turn == 1:
            return self.side_streams
        streams = [self._compute_stream, *self.side_streams]
        return [streams[(self._turn - 2) % len(streams)]]
