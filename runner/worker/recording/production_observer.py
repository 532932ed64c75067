"""Records a run that trains as production does, so that a race between streams can show."""

from __future__ import annotations

import os
from typing import Any

import torch

from ...protocol.messages import NO_RACE_PROVOKED
from ..context import Context
from ..probes.base import ProbeConfig
from ..stream_delays import StreamDelays
from .probe_runner import ProbeRunner


class ProductionObserver(ProbeRunner):
    """Runs the probes on the loaded model, in the first `probed_steps`, and at the end. No other step waits."""

    def __init__(self, context: Context, config: ProbeConfig, probed_steps: int = 0) -> None:
        super().__init__(context, config)
        self._probed_steps = probed_steps
        self._unread_steps: list[tuple[int, Any, Any | None, bool]] = []
        self._delays = StreamDelays(context.recorder.alive) if context.placement.on_gpus else None

    def step_begins(self) -> None:
        if self._is_probing:
            super().step_begins()
        elif self._delays:
            self._delays.next_turn()

    def before_update(self) -> None:
        if self._is_probing:
            super().before_update()
        elif self._delays:
            self._delays.delay_if_its_turn()

    def step_ends(self, step: int, loss: Any, reported_norm: Any | None, applied: bool = True) -> None:
        if self._is_probing:
            super().step_ends(step, loss, reported_norm, applied)
            return
        if isinstance(reported_norm, torch.Tensor):
            reported_norm = reported_norm.clone()  # the library may write the next step's over it
        self._unread_steps.append((step, loss, reported_norm, applied))
        self._context.recorder.write("values", step=step, same={"applied": float(applied)})
        self._context.recorder.stepped()

    def finished(self) -> None:
        if self._delays:
            self._delays.stop()
        if not (self._delays and self._delays.side_streams):
            self._context.recorder.write("facts", assumed=[f"{NO_RACE_PROVOKED}, since it used no second stream."])
        elif os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
            self._context.recorder.write("facts", assumed=[f"{NO_RACE_PROVOKED}, since CUDA_LAUNCH_BLOCKING is 1."])
        self._now()  # waits for every stream, before the losses are read
        for step, loss, reported_norm, applied in self._unread_steps:
            self._record_step(step, loss, reported_norm, applied)
        super().finished()

    @property
    def _is_probing(self) -> bool:
        return self._steps_done < self._probed_steps
