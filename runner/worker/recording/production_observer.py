"""Records a run that trains as production does, so that a race between streams can show."""

from __future__ import annotations

from typing import Any

import torch

from ..context import Context
from ..probes.base import ProbeConfig
from ..stream_delays import StreamDelays
from .probe_runner import ProbeRunner

_NO_SECOND_STREAM = "It used no second stream that could be delayed, so no race between streams was provoked."


class ProductionObserver(ProbeRunner):
    """Runs the probes only before the first step and after the last. In between it never waits for the device."""

    def __init__(self, context: Context, config: ProbeConfig) -> None:
        super().__init__(context, config)
        self._unread_steps: list[tuple[int, Any, Any | None, bool]] = []
        self._delays = StreamDelays(context.recorder.alive) if context.placement.on_gpus else None

    def step_begins(self) -> None:
        if self._delays:
            self._delays.next_turn()

    def before_update(self) -> None:
        if self._delays:
            self._delays.delay_if_its_turn()

    def step_ends(self, step: int, loss: Any, reported_norm: Any | None, applied: bool = True) -> None:
        if isinstance(reported_norm, torch.Tensor):
            reported_norm = reported_norm.clone()  # the library may write the next step's over it
        self._unread_steps.append((step, loss, reported_norm, applied))
        self._context.recorder.write("values", step=step, same={"applied": float(applied)})
        self._context.recorder.stepped()

    def finished(self) -> None:
        if self._delays:
            self._delays.stop()
        if not (self._delays and self._delays.side_streams):
            self._context.recorder.write("facts", assumed=[_NO_SECOND_STREAM])
        self._now()
        for step, loss, reported_norm, applied in self._unread_steps:
            self._record_step(step, loss, reported_norm, applied)
        super().finished()
