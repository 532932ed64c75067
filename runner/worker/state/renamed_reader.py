"""The state of an engine whose parameters are not those of the model that was loaded, under that model's names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .reader import StateReader

Read = Callable[[Any], Any]  # from one of the engine's parameters to a tensor of its state, or None
Assemble = Callable[[Read], Any]  # makes the tensor of one of the loaded model's parameters. Every rank calls it


class RenamedReader(StateReader):
    """Its parameters are the functions that put each tensor together."""

    def __init__(self, parts: StateReader, assemblers: dict[str, Assemble]) -> None:
        super().__init__(torch.nn.Module(), parts.optimizer)
        self._parts = parts
        self._parameters = list(assemblers.items())

    def live(self, parameter: Assemble) -> Any:
        return parameter(self._parts.live)

    def master(self, parameter: Assemble) -> Any:
        return parameter(self._parts.master)

    def gradient(self, parameter: Assemble) -> Any | None:
        return parameter(self._parts.gradient)

    def moment(self, parameter: Assemble, key: str) -> Any | None:
        return parameter(lambda part: self._parts.moment(part, key))


def from_each_rank(tensor: Any | None, device: Any) -> list[Any | None]:
    """Every rank's tensor, in the order of the ranks."""
    tensors: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(tensors, None if tensor is None else tensor.detach().cpu().clone())
    return [None if tensor is None else tensor.to(device) for tensor in tensors]
