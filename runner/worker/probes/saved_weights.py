"""Records what the files of a user's job should hold. The judge looks for these checksums among the saved tensors."""

from __future__ import annotations

import torch

from ..state.fingerprint import checksum
from .base import Probe


class SavedWeightsProbe(Probe):
    """A job may save the weights in use, or the master weights, in any precision. So each has several checksums."""

    name = "saved_weights"
    order = 90

    def on_finish(self, step: int) -> None:
        if not self.config.checks_files:
            return
        checksums = {}
        trained = [(name, parameter) for name, parameter in self.state.parameters() if parameter.requires_grad]
        for index, (name, parameter) in enumerate(trained):
            master = self.state.master(parameter)
            live = self.state.live(parameter)
            if self.context.owns(index):
                checksums[name] = [
                    checksum(master, torch.float32),
                    checksum(live, torch.float32),
                    checksum(master, torch.bfloat16, torch.float32),
                    checksum(master, torch.float16, torch.float32),
                ]
            del master, live  # before the next ones are read
        self.context.recorder.write("final_weights", checksums=checksums)
