"""Takes the watcher's place in a timed run. Between the timed steps it reads the clock, and does nothing else."""

from __future__ import annotations

import statistics
from typing import Any

import torch

from ...protocol.task_specs import PHASED_STEPS, TrainingSpec
from ..context import Context
from ..state.reader import StateReader
from .probe_runner import ProbeRunner


class StepTimer(ProbeRunner):
    def __init__(self, context: Context, spec: TrainingSpec) -> None:
        super().__init__(context, spec)
        self._last_timed = spec.steps - PHASED_STEPS
        self._times: dict[int, dict[str, float]] = {}
        self._ended = self._entered = self._forward = self._updating = 0.0
        self._in_phases = False

    def loaded(self, state_reader: StateReader, world_size: int) -> None:
        self.state_reader = state_reader
        self._monitor.loaded()
        self._ended = self._now()

    def step_begins(self) -> None:
        if self._in_phases:
            torch.distributed.barrier()  # so that a rank's forward time holds no wait for the last step's laggard
            self._forward, self._began = 0.0, self._now()

    def before_update(self) -> None:
        if self._in_phases:
            self._updating = self._now()

    def step_ends(self, step: int, loss: float, reported_norm: Any | None, applied: bool = True) -> None:
        """From the end of one step to the end of the next, so that the driver's work in between counts too."""
        before, self._ended = self._ended, self._now()
        if applied and self._in_phases:
            self._times[step] = {
                "forward_time": self._forward,
                "backward_time": self._updating - self._began - self._forward,
                "optimizer_time": self._ended - self._updating,
            }
        elif applied and step > self._last_timed - self._spec.timed_steps:
            self._times[step] = {"step_time": self._ended - before}
        if step == self._last_timed:
            self._time_phases()
        self._recorder.stepped()

    def loss(self, measure: str, step: int, value: float) -> None:
        """Losses are for the runs that have probes."""

    def finished(self) -> None:
        for step, times in self._times.items():
            self._recorder.write("values", step=step, mean=times)
        forward = [times["forward_time"] for times in self._times.values() if "forward_time" in times]
        self._monitor.finished(self._spec.steps, forward_time=statistics.median(forward or [0.0]))

    def _time_phases(self) -> None:
        def enter(*_: Any) -> None:
            self._entered = self._now()

        def leave(*_: Any) -> None:
            self._forward += self._now() - self._entered

        self._in_phases = True
        self.state_reader.model.register_forward_pre_hook(enter, prepend=True)  # before ZeRO gathers its weights
        self.state_reader.model.register_forward_hook(leave)
