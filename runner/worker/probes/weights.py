"""Records the loaded weights, and how far training has moved them."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..context import Context
from ..state.fingerprint import fingerprint
from .base import Fingerprints, Probe, ProbeConfig


class WeightsProbe(Probe):
    """Keeps a copy of the initial weights in host memory, spread over the ranks, to measure updates from.

    Of a frozen tensor it keeps only the fingerprint, since under LoRA those are nearly the whole model.
    """

    name = "weights"
    order = 50

    def __init__(self, context: Context, config: ProbeConfig) -> None:
        super().__init__(context, config)
        self._initial: dict[str, Any] = {}
        self._loaded: Fingerprints = {}
        self._last_recorded = 0

    def on_loaded(self) -> None:
        if self.is_resumed:
            self._load_initial()
            return
        parameters = dict(self.state.parameters())
        elements = {}
        for name, master in self.own_masters():
            elements[name] = master.numel()
            self._loaded[name] = fingerprint(master)
            if parameters[name].requires_grad:
                self._initial[name] = master.to("cpu", copy=True).contiguous()
        self.context.recorder.write("facts", elements=elements)
        self.record_tensors("weights", 1, self._loaded)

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
            torch.save((self._initial, self._loaded), file)

    def _record_updates(self, step: int) -> None:
        updates = {}
        for name, master in self.own_masters():
            if name in self._initial:
                updates[name] = fingerprint(master - self._initial[name].to(master.device))
            else:
                updates[name] = _change(self._loaded[name], fingerprint(master))
        self.record_tensors("update", step, updates)
        self._last_recorded = step

    def _load_initial(self) -> None:
        """Reads every rank's file, since the number of ranks may have changed."""
        own_names = {name for index, (name, _) in enumerate(self.state.parameters()) if self.context.owns(index)}
        for path in self.context.scratch.glob("initial-*.pt"):
            initial, loaded = torch.load(str(path), weights_only=True, mmap=True)
            self._initial |= {name: initial[name].clone() for name in own_names & initial.keys()}
            self._loaded |= loaded


def _change(before: list[float], after: list[float]) -> list[float]:
    """The fingerprint of the difference of two tensors, from theirs. Its norm is an estimate."""
    projections = [new - old for old, new in zip(before[1:], after[1:], strict=True)]
    return [math.hypot(*projections) / math.sqrt(len(projections)), *projections]
