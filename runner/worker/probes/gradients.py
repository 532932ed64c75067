"""Reads a step's gradients: each tensor whole at first, and then only their norm, from each rank's own shards."""

from __future__ import annotations

import math

import torch

from ..context import Context
from ..state.reader import StateReader
from .fingerprint import fingerprint

Prints = dict[str, list[float]]

_AGREE_WITHIN = 1e-9


class GradientReader:
    """A whole tensor costs a collective, and a shard none. But shards are read through what a release may change, and
    may be held by several ranks. So they serve only once they have added up to the whole tensors' norm in this run.
    """

    def __init__(self, context: Context, state_reader: StateReader) -> None:
        self._context, self._state_reader = context, state_reader
        self._shards_add_up = False

    def read(self, whole: bool) -> tuple[float | None, Prints]:
        """This rank's part of the squared norm, or None where there are no gradients; and its tensors' fingerprints."""
        if self._shards_add_up and not whole:
            return self._state_reader.shard_squares(), {}
        prints, readable = {}, False
        for index, (name, parameter) in enumerate(self._state_reader.parameters()):
            gradient = self._state_reader.gradient(parameter)
            readable |= gradient is not None
            if self._context.owns(index):
                prints[name] = fingerprint(torch.zeros(1) if gradient is None else gradient)
            self._context.recorder.alive()
        squares = sum(numbers[0] ** 2 for numbers in prints.values())
        if self._state_reader.shards_gradients:
            self._shards_add_up = self._agrees(squares)
        return squares if readable else None, prints

    def _agrees(self, squares: float) -> bool:
        """Every rank gets the same answer, whatever fails on one."""
        try:
            of_shards = self._state_reader.shard_squares()
        except Exception:
            of_shards = math.nan
        sums = torch.tensor([squares, of_shards], dtype=torch.float64, device=self._context.device)
        torch.distributed.all_reduce(sums)
        expected, found = sums.tolist()
        return 0 < expected < math.inf and math.isclose(found, expected, rel_tol=_AGREE_WITHIN)
