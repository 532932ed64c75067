"""Records the loaded weights, and how far training has moved them."""

from __future__ import annotations

from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file

from ..context import Context
from ..state.fingerprint import fingerprint
from .base import Probe, ProbeConfig


class WeightsProbe(Probe):
    """Keeps a copy of the initial weights in host memory, spread over the ranks, to measure updates from."""

    name = "weights"
    order = 50

    def __init__(self, context: Context, config: ProbeConfig) -> None:
        super().__init__(context, config)
        self._initial: dict[str, Any] = {}

    def on_loaded(self) -> None:
        if self.is_resumed:
            self._initial = self._load_initial()
            return
        self._initial = {name: master.to("cpu", copy=True).contiguous() for name, master in self.own_masters()}
        self.context.recorder.write("facts", elements={name: weight.numel() for name, weight in self._initial.items()})
        self.record_tensors("weights", 1, {name: fingerprint(weight) for name, weight in self._initial.items()})

    def on_step_end(self, step: int, applied: bool) -> None:
        if step not in _update_steps(self.config.steps):
            return
        updates = {}
        for name, master in self.own_masters():
            updates[name] = fingerprint(master - self._initial[name].to(master.device))
        self.record_tensors("update", step, updates)

    def before_resume(self) -> None:
        """The resumed run's updates must count from the same weights."""
        save_file(self._initial, self.context.scratch / f"initial-{self.context.rank}.safetensors")

    def _load_initial(self) -> dict[str, Any]:
        """Reads every rank's file, since the number of ranks may have changed."""
        own_names = {name for index, (name, _) in enumerate(self.state.parameters()) if self.context.owns(index)}
        initial: dict[str, Any] = {}
        for path in self.context.scratch.glob("initial-*.safetensors"):
            with safe_open(path, "pt") as file:
                initial |= {name: file.get_tensor(name) for name in own_names & set(file.keys())}
        return initial


def _update_steps(steps: int) -> set[int]:
    """Steps 4, 8, 16, ... and the last. At step 1, Adam turns the noisy sign of a tiny gradient into a whole step."""
    return {steps, *(2**power for power in range(2, steps.bit_length()))}
