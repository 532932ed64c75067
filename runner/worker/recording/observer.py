"""The interface through which a driver reports its progress."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from typing import Any

from .. import devices
from ..context import Context
from ..state.reader import StateReader
from .resource_monitor import ResourceMonitor


class TrainingObserver(ABC):
    """Every rank's driver calls these methods, in the order in which they stand here."""

    state: StateReader  # set by `loaded`

    def __init__(self, context: Context) -> None:
        self._context = context
        self._monitor = ResourceMonitor(context)

    @abstractmethod
    def loaded(self, state: StateReader, world_size: int) -> None:
        """The model and optimizer are ready. `world_size` is the driver's own, and may not be what was launched."""

    def replaced(self, state: StateReader) -> None:
        """Training goes on in another engine, which holds the same state."""
        self.state = state

    @abstractmethod
    def configured(self, engine: Any) -> None:
        """A DeepSpeed engine has been built."""

    @abstractmethod
    def step_begins(self) -> None:
        """The first forward pass of an optimizer step is next."""

    @abstractmethod
    def before_update(self) -> None:
        """The step's gradients are complete, and nothing has clipped or applied them."""

    @abstractmethod
    def step_ends(self, step: int, loss: Any, reported_norm: Any | None, applied: bool = True) -> None:
        """The optimizer has stepped, or has skipped the step if `applied` is false.

        `loss` is this rank's, and `reported_norm` the gradient norm that the library gives, if any. Each may be a
        tensor, which a driver must not read itself, since that waits for the device.
        """

    @abstractmethod
    def loss(self, measure: str, step: int, value: float) -> None:
        """This rank has computed a loss other than the training loss, such as `eval_loss`."""

    @abstractmethod
    def finished(self) -> None:
        """Training is over."""

    @abstractmethod
    def before_resume(self) -> None:
        """Other processes will now resume this run from a checkpoint."""

    def _now(self) -> float:
        """The time once the device has done all the work that is queued."""
        devices.synchronize(self._context.device)
        return time.perf_counter()
