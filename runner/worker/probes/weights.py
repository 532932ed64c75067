"""Records the loaded weights, and how far training has moved them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..context import Context
from ..state.fingerprint import fingerprint, sketch
from .base import Probe, ProbeConfig


class _Summary(NamedTuple):
    fingerprint: list[float]
    sketch: Any
    elements: int


class WeightsProbe(Probe):
    """Measures updates from a fingerprint and a sketch of each loaded tensor, and so keeps no copy of the model."""

    name = "weights"
    order = 50

    def __init__(self, context: Context, config: ProbeConfig) -> None:
        super().__init__(context, config)
        self._loaded: dict[str, _Summary] = {}
        self._last_recorded = 0

    def on_loaded(self) -> None:
        if self.is_resumed:
            self._read_loaded()
            return
        self._loaded = self.summarise(self.state.masters(), _summary)
        elements = {name: loaded.elements for name, loaded in self._loaded.items()}
        self.context.recorder.write("facts", elements=elements, sketched=True)
        self.record_tensors("weights", 1, {name: loaded.fingerprint for name, loaded in self._loaded.items()})

    def on_step_end(self, step: int, applied: bool) -> None:
        # Steps 4, 8, 16, ... and the last. At step 1, Adam turns the noisy sign of a tiny gradient into a whole step.
        if step == self.config.last_step or (step >= 4 and step.bit_count() == 1):
            self._record_updates(step)

    def on_finish(self, step: int) -> None:
        if step != self._last_recorded:
            self._record_updates(step)

    def before_resume(self) -> None:
        """The resumed run's updates must count from the same weights."""
        with (self.context.scratch / f"initial-{self.context.rank}.pt").open("wb") as file:
            torch.save({name: tuple(loaded) for name, loaded in self._loaded.items()}, file)

    def _record_updates(self, step: int) -> None:
        current = self.summarise(self.state.masters(), _summary)
        self.record_tensors("update", step, {name: _change(self._loaded[name], current[name]) for name in current})
        self._last_recorded = step

    def _read_loaded(self) -> None:
        """Reads every rank's file, since the number of ranks may have changed."""
        for path in self.context.scratch.glob("initial-*.pt"):
            stored = torch.load(str(path), weights_only=True)
            self._loaded |= {name: _Summary(*fields) for name, fields in stored.items()}


def _summary(master: Any) -> _Summary:
    return _Summary(fingerprint(master), sketch(master), master.numel())


def _change(before: _Summary, after: _Summary) -> list[float]:
    """The fingerprint of the difference of two tensors."""
    projections = [new - old for old, new in zip(before.fingerprint[1:], after.fingerprint[1:], strict=True)]
    return [float(torch.linalg.vector_norm(after.sketch - before.sketch)), *projections]
