"""Writes the records of one rank of a user's job, through the observers that the built-in cells use."""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...protocol import probe_request
from ...protocol.interleaving import Interleaving
from ...protocol.placement import Placement
from ...protocol.probe_request import ProbeRequest
from ...protocol.records import Recorder
from .. import host_memory
from ..context import Context
from ..probes.base import ProbeConfig
from ..recording.module_observer import ModuleObserver
from ..recording.observer import TrainingObserver
from ..recording.probe_runner import ProbeRunner
from ..recording.production_observer import ProductionObserver
from ..recording.step_profiler import StepProfiler
from ..recording.step_timer import StepTimer
from ..state.reader import StateReader
from . import what_ran
from .forward_passes import ForwardPasses

_STEPS_WITH_COSTS = 50  # counting memory takes milliseconds, which a long run of short steps would feel


@dataclass(frozen=True)
class Training:
    """The model that a job trains, and what trains it."""

    state: StateReader
    parallel: dict[str, Any]  # `engine`, and under DeepSpeed `zero_stage`, `offload` and `hpz`
    engine: Any | None = None  # DeepSpeed's


FindTraining = Callable[[Context], Training]


class Recording:
    """Create it on every rank, just before the first update."""

    def __init__(
        self, request: ProbeRequest, forward_passes: ForwardPasses, find_training: FindTraining, began: float
    ) -> None:
        self._request = request
        self._forward_passes = forward_passes
        self._context = _context(request, began)
        self._observer = _observer(request, self._context)
        self._peak_bytes = 0

        training = find_training(self._context)
        ran = what_ran.describe(training.state, training.parallel, forward_passes.dtypes, self._context.world_size)
        trained = [name for name, parameter in training.state.parameters() if parameter.requires_grad]
        self._context.recorder.write("facts", ran=ran, precision=ran["precision"], trained=trained)
        self._observer.loaded(training.state, self._context.world_size)
        if training.engine is not None:
            self._observer.configured(training.engine)
        self._observer.step_begins()

    def before_update(self) -> None:
        """The step's gradients are complete."""
        self._observer.before_update()

    def end_step(self, step: int, loss: Any, reported_norm: Any | None, applied: bool) -> None:
        """The next step begins at once, so that its time includes loading its data."""
        hashes = self._forward_passes.end_step()
        if reported_norm is not None and hasattr(reported_norm, "full_tensor"):
            reported_norm = reported_norm.full_tensor()
        self._observer.step_ends(step, loss, reported_norm, applied)
        if not (self._request.timed_steps or self._request.first_step or self._request.as_production):
            self._context.recorder.write("values", step=step, sum=hashes)
            self._peak_bytes = host_memory.private_peak()
        self._observer.step_begins()

    def finish(self, step: int) -> None:
        """Reads the final state, and ends the records."""
        if self._peak_bytes:
            self._context.recorder.write("values", step=step, most={"peak_private_bytes": self._peak_bytes})
        if self._request.timed_steps or not self._request.first_step:
            self._observer.finished()
        if self._request.will_resume:
            self._observer.before_resume()
        gc.unfreeze()  # or the script could no longer free its model
        self._context.recorder.end()


def _context(request: ProbeRequest, began: float) -> Context:
    """The ranks are the job's own, which need not be those that were launched."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if is_distributed else 0
    world_size = torch.distributed.get_world_size() if is_distributed else 1
    path = Path(request.folder, f"{os.getpid()}{probe_request.RECORDS_SUFFIX}")
    # A job that waits for its turn prints nothing, and counts as alive by its writes to this folder.
    heartbeats = path.with_suffix(".heartbeats") if request.interleaving else os.devnull
    recorder = Recorder(path, os.open(heartbeats, os.O_WRONLY | os.O_CREAT, 0o666))
    recorder.write("start", rank=rank, world_size=world_size, time=time.time())
    return Context(
        rank=rank,
        local_rank=int(os.environ.get("LOCAL_RANK", 0)),
        world_size=world_size,
        placement=Placement("cuda" if torch.cuda.is_initialized() else "cpu"),
        phase=2 if request.first_step else 1,
        scratch=Path(request.scratch),
        recorder=recorder,
        began=began,
        interleaving=Interleaving(**request.interleaving) if request.interleaving else None,
    )


def _observer(request: ProbeRequest, context: Context) -> TrainingObserver:
    if request.timed_steps:
        assert request.last_step is not None
        return (StepProfiler if request.profiled else StepTimer)(context, request.last_step, request.timed_steps)
    if request.traced_steps:
        return ModuleObserver(context, request.traced_steps)
    if request.as_production:  # attaching has waited for the device already, so the first step may be probed
        return ProductionObserver(context, ProbeConfig(request.last_step, checks_files=True), probed_steps=1)
    steps_with_costs = 0 if request.first_step else _STEPS_WITH_COSTS
    return ProbeRunner(context, ProbeConfig(request.last_step, steps_with_costs=steps_with_costs, checks_files=True))
