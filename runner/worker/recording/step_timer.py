"""Times the steps of a timed run."""

from __future__ import annotations

import statistics
from typing import Any

import torch

from ...protocol.task_specs import PHASED_STEPS
from ..context import Context
from ..state.reader import StateReader
from .interleaver import Interleaver
from .observer import TrainingObserver


class StepTimer(TrainingObserver):
    """The observer of a timed run. Between the timed steps it reads the clock, and passes the turn on.

    The run has warm-up steps, then `timed_steps`, then `PHASED_STEPS` in which forward, backward and optimizer are
    timed apart.
    """

    def __init__(self, context: Context, steps: int, timed_steps: int) -> None:
        super().__init__(context)
        self._interleaver = Interleaver(context)
        self._turn_facts: dict[str, float] = {}
        self._steps = steps
        self._last_timed_step = steps - PHASED_STEPS
        self._last_warm_up_step = self._last_timed_step - timed_steps
        self._times: dict[int, dict[str, float]] = {}
        self._losses: dict[int, Any] = {}
        self._times_phases = False
        self._step_began = 0.0
        self._last_step_ended = 0.0
        self._input_s = 0.0
        self._forward_began = 0.0
        self._forward_s = 0.0
        self._update_began = 0.0

    def loaded(self, state: StateReader, world_size: int) -> None:
        self.state = state
        self._monitor.record_start_up()
        self._interleaver.join()
        self._last_step_ended = self._now()

    def configured(self, engine: Any) -> None:
        """The run with probes records the config."""

    def step_begins(self) -> None:
        if self._times_phases:
            self._input_s = self._now() - self._last_step_ended
            if self._context.world_size > 1:
                torch.distributed.barrier()  # so that no forward time includes waiting for a slower rank's last step
            self._forward_s = 0.0
            self._step_began = self._now()

    def before_update(self) -> None:
        if self._times_phases:
            self._update_began = self._now()

    def step_ends(self, step: int, loss: Any, reported_norm: Any | None, applied: bool = True) -> None:
        """A step's time runs from the last call of this, so that the driver's work between steps counts too."""
        ended = self._now()
        self._losses[step] = loss
        if applied and self._times_phases:
            self._times[step] = {
                "input_time": self._input_s,
                "forward_time": self._forward_s,
                "backward_time": self._update_began - self._step_began - self._forward_s,
                "optimizer_time": ended - self._update_began,
            }
        elif applied and step > self._last_warm_up_step:
            self._times[step] = {"step_time": ended - self._last_step_ended}
        if step == max(1, self._last_warm_up_step):
            self._context.recorder.write("facts", warmed_up=True)
        if step == self._last_timed_step:
            self._turn_facts = self._interleaver.facts()
            self._start_timing_phases()
        self._context.recorder.stepped()
        self._interleaver.step_ends(step, ends_the_turn=step in (self._last_timed_step, self._steps))
        self._last_step_ended = self._now()

    def loss(self, measure: str, step: int, value: float) -> None:
        """The run with probes records the other losses."""

    def finished(self) -> None:
        """Where the ranks begin each turn together, a step takes as long as the slowest of them."""
        self._interleaver.leave()
        for step, loss in self._losses.items():
            times = self._times.get(step, {})
            rule = "most" if self._context.interleaving and "step_time" in times else "mean"
            self._context.recorder.write("values", step=step, mean={"loss": float(loss)})
            self._context.recorder.write("values", step=step, **{rule: times})
        forward_times = [times["forward_time"] for times in self._times.values() if "forward_time" in times]
        self._monitor.record_peaks(
            self._steps, forward_time=statistics.median(forward_times or [0.0]), **self._turn_facts
        )

    def before_resume(self) -> None:
        """A timed run is never resumed."""

    def _start_timing_phases(self) -> None:
        def on_forward_begin(*_: Any) -> None:
            self._forward_began = self._now()
            if not self._forward_s:  # a user's job loads its batch after `step_begins`
                self._input_s += self._forward_began - self._step_began
                self._step_began = self._forward_began

        def on_forward_end(*_: Any) -> None:
            self._forward_s += self._now() - self._forward_began

        self._times_phases = True
        self.state.model.register_forward_pre_hook(on_forward_begin, prepend=True)  # before ZeRO gathers its weights
        self.state.model.register_forward_hook(on_forward_end)
