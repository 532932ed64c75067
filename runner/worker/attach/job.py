"""Turns what the libraries report of a user's training into the steps that an observer expects."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import multiprocessing.util
import os
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...protocol import probe_request
from ...protocol.probe_request import ProbeRequest
from .forward_passes import ForwardPasses

if TYPE_CHECKING:
    from .recording import FindTraining, Recording


class StepsDone(SystemExit):
    """Ends a script that goes on after its last step. As any `sys.exit()`, it passes `except Exception`."""


@functools.cache
def current() -> ObservedJob:
    """The job of this process."""
    return ObservedJob(ProbeRequest(**json.loads(os.environ[probe_request.VARIABLE])))


class ObservedJob:
    """Follows the optimizer that steps first, and the model that it trains.

    The probes attach just before that first update, when the weights are still as they were loaded. A model that only
    runs forward, such as DPO's reference, is therefore never taken for the trained one.
    """

    def __init__(self, request: ProbeRequest) -> None:
        self.request = request
        self.forward_passes = ForwardPasses(request)
        self.steps_done = request.first_step
        self.under_trainer = False  # which then gives the loss, and says when a step ends
        self.reported_norm: Any | None = None
        self._began = time.perf_counter()
        self._recording: Recording | None = None
        self._optimizer_id: int | None = None
        self._process = os.getpid()
        self._has_gone_backward = False
        self._backward_depth = 0
        self._loss: Any = 0.0
        self._applied = False
        self._is_over = False
        self._was_ended = False
        self._unprobed_update_is_noted = False

    @property
    def is_at_its_last_step(self) -> bool:
        """Whether the job has taken the steps that it is allowed."""
        return self.request.last_step is not None and self.steps_done >= self.request.last_step

    def add_loss(self, loss: Any, weight: float = 1.0) -> None:
        """Adds a micro-batch's part to this step's loss. It stays a tensor, so that nothing waits for the device."""
        if not self._is_over and hasattr(loss, "detach") and loss.numel() == 1:
            with self._guarded():
                self._loss = self._loss + loss.detach().float().sum() * weight

    @contextlib.contextmanager
    def going_backward(self, loss: Any, weight: float = 1.0) -> Iterator[None]:
        """Wraps a backward pass. Only the outermost call has the script's own loss: libraries scale it on the way."""
        if self._backward_depth == 0 and not self.under_trainer:
            self.add_loss(loss, weight)
        self._has_gone_backward = True
        self._backward_depth += 1
        try:
            with self.forward_passes.nested():  # those that recompute activations
                yield
        finally:
            self._backward_depth -= 1

    def follows(self, optimizer: Any) -> bool:
        """Whether that optimizer or engine has taken the job's steps so far."""
        return self._optimizer_id == id(optimizer)

    def is_followed(self, optimizer: Any) -> bool:
        """Whether an update by that optimizer or engine is a step of the job.

        Libraries also step optimizers to make them allocate their state. That comes before any training.
        """
        if self._optimizer_id is None and (self._has_gone_backward or self.forward_passes.has_trained):
            self._optimizer_id = id(optimizer)
        return self.follows(optimizer)

    def before_update(self, find_training: FindTraining) -> None:
        """The step's gradients are complete. `find_training` is called at the first update.

        Raises `StepsDone` for a step beyond the last. No sooner, since a script that ends by itself should do so.
        """
        if self.is_at_its_last_step and not self.under_trainer:
            self._was_ended = True
            self.note("ended_by_exit", True)
            raise StepsDone(0)
        if self._is_over:
            if not self._unprobed_update_is_noted:
                self._unprobed_update_is_noted = True
                self.note("trains_on", True)
            return
        with self._guarded():
            if self._recording is None:
                self._attach(find_training)
            assert self._recording is not None
            self._recording.before_update()

    def after_update(self, applied: bool) -> None:
        """The optimizer has stepped, or fp16 has overflowed."""
        self._applied = applied
        if not self.under_trainer:
            self.end_step()

    def end_step(self) -> None:
        """Records the step, and finishes if it was the last."""
        self.steps_done += 1
        if self._recording and not self._is_over:
            with self._guarded():
                self._recording.end_step(self.steps_done, self._loss, self.reported_norm, self._applied)
        self._loss = 0.0
        self.reported_norm = None
        self._applied = False
        if self.is_at_its_last_step:
            self.finish()

    def finish(self) -> None:
        """Reads the final state, and lets go of the model. Every rank must call it while the process group is up."""
        if self._recording and not self._is_over and os.getpid() == self._process:
            with self._guarded():
                self._recording.finish(self.steps_done)
            self._stop_observing()

    def note(self, kind: str, value: Any) -> None:
        """Notes something that can happen on one rank alone, or after the records have ended."""
        path = Path(self.request.folder, f"{os.getpid()}{probe_request.NOTES_SUFFIX}")
        with contextlib.suppress(OSError), path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"kind": kind, "value": value}) + "\n")

    def note_saved(self, path: Any) -> None:
        """Notes a file of tensors that has just been written, which may lie outside the output folder."""
        if isinstance(path, (str, os.PathLike)):
            with contextlib.suppress(OSError):
                self.note("saved", [str(Path(path).absolute()), Path(path).stat().st_mtime_ns])

    def _attach(self, find_training: FindTraining) -> None:
        from .recording import Recording  # only now, since most processes that import torch train nothing

        self._process = os.getpid()
        self._recording = Recording(self.request, self.forward_passes, find_training, self._began)
        atexit.register(self._on_exit)
        multiprocessing.util.Finalize(None, self._on_exit, exitpriority=0)  # a forked rank runs no `atexit`

    def _on_exit(self) -> None:
        if getattr(sys, "last_value", None) is not None:  # an exception, which the other ranks may not have met
            return
        self.finish()
        distributed = sys.modules["torch"].distributed
        if self._was_ended and distributed.is_initialized():  # the script never reached its own clean-up
            distributed.destroy_process_group()

    def _stop_observing(self) -> None:
        self._is_over = True
        self._recording = None
        self.forward_passes.stop_hashing()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """An error of ours ends the probes, and never the job."""
        try:
            with self.forward_passes.nested():
                yield
        except Exception as error:
            traceback.print_exc()
            self.note("failed", f"they failed at step {self.steps_done + 1} ({type(error).__name__}: {error})"[:400])
            self._stop_observing()
