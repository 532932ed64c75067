"""Records each gradient tensor at the first applied step, and the gradient norm at every step."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..context import Context
from ..state.fingerprint import fingerprint, squared_norm
from .base import Fingerprints, Probe, ProbeConfig

_RELATIVE_TOLERANCE = 1e-9


class GradientsProbe(Probe):
    """Reads whole tensors at first, and later only this rank's shards, which costs no collective.

    Shards are read through internals that a release may change, and several ranks may hold the same shard. So they
    are used only once they have added up to the norm of the whole tensors in this run.
    """

    name = "gradients"
    order = 40

    def __init__(self, context: Context, config: ProbeConfig) -> None:
        super().__init__(context, config)
        self._needs_fingerprints = not self.is_resumed
        self._shards_add_up = False
        self._fingerprints: Fingerprints = {}
        self._squares: float | None = None  # this rank's part of the squared norm; None if there are no gradients

    def on_loaded(self) -> None:
        self._shards_add_up = False

    def on_step_begin(self) -> None:
        self._squares = None

    def before_update(self) -> None:
        if self._shards_add_up and not self._needs_fingerprints:
            self._squares = self.state.shard_squares()
        else:
            self._read_whole_tensors()

    def on_step_end(self, step: int, applied: bool) -> None:
        if not applied or self._squares is None:
            return
        if self._needs_fingerprints:
            self._needs_fingerprints = False
            self.record_tensors("gradients", step, self._fingerprints)
        self.record_values(step, squares={"measured_grad_norm": self._squares})

    def _read_whole_tensors(self) -> None:
        fingerprints = {}
        has_gradients = False
        for index, (name, parameter) in enumerate(self.state.parameters()):
            gradient = self.state.gradient(parameter)
            has_gradients |= gradient is not None
            if self.context.owns(index):
                fingerprints[name] = self._describe(torch.zeros(1) if gradient is None else gradient)
            del gradient  # before the next one is read
            self.context.recorder.alive()
        squares = sum(norm**2 for norm, *_ in fingerprints.values())
        if self.state.shards_gradients:
            self._shards_add_up = self._shards_agree_with(squares)
        self._fingerprints = fingerprints
        self._squares = squares if has_gradients else None

    def _describe(self, gradient: Any) -> list[float]:
        """The fingerprint, or after the first step just the norm with which that begins."""
        if self._needs_fingerprints:
            return fingerprint(gradient)
        return [math.sqrt(squared_norm(gradient))]

    def _shards_agree_with(self, whole_squares: float) -> bool:
        """Every rank gets the same answer, even if reading the shards fails on one."""
        try:
            shard_squares = self.state.shard_squares()
        except Exception:
            shard_squares = math.nan
        sums = torch.tensor([whole_squares, shard_squares], dtype=torch.float64, device=self.context.device)
        torch.distributed.all_reduce(sums)
        of_tensors, of_shards = sums.tolist()
        return 0 < of_tensors < math.inf and math.isclose(of_shards, of_tensors, rel_tol=_RELATIVE_TOLERANCE)
