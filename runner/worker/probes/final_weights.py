"""Checks what must hold of the trained weights, whatever the data."""

from __future__ import annotations

from typing import Any

import torch

from ..state.fingerprint import checksum, chunks
from .base import Probe


class LiveWeightsProbe(Probe):
    """The weights in use must equal the optimizer's master copy, and their checksums must agree between ranks."""

    name = "live_weights"
    order = 70
    always_runs = True

    def on_finish(self, step: int) -> None:
        checksums = {}
        stale = []
        masters = self.state.masters()
        for name, parameter in self.state.parameters():
            master = next(masters)
            live = self.state.live(parameter)
            checksums[name] = checksum(live)
            if any(map(_lags_its_master, chunks(live), chunks(master))):
                stale.append(name)
            del master, live  # before the next ones are read
            self.context.recorder.alive()
        self.context.recorder.write("checksums", step=step, tensors=checksums)
        self.record_check("live_weights", step, stale)


class TiedWeightsProbe(Probe):
    """Tied input and output embeddings must still be equal."""

    name = "tied"
    order = 80
    always_runs = True

    def on_finish(self, step: int) -> None:
        self.record_check("tied", step, self._untied_names())

    def _untied_names(self) -> list[str]:
        model = self.state.model
        ties = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
        if not ties or not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
            return []
        inputs = model.get_input_embeddings().weight
        outputs = model.get_output_embeddings().weight
        if inputs is outputs or checksum(self.state.live(inputs)) == checksum(self.state.live(outputs)):
            return []
        return [name for name, parameter in self.state.parameters() if parameter is outputs]


def _lags_its_master(live: Any, master: Any) -> bool:
    """Whether they are more than one unit in the last place apart, which no way of rounding explains."""
    limits = torch.finfo(live.dtype)
    master = master.to(live.device).double()
    allowed = limits.eps * master.abs().clamp(min=limits.tiny)
    return bool(((live.double() - master).abs() > allowed).any())
