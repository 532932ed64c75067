"""The state of a model under FSDP's first version, where each rank holds a flat piece of every parameter."""

from __future__ import annotations

from typing import Any

import torch

from .reader import StateReader


class FsdpReader(StateReader):
    """Joins the ranks' pieces in order. The tensors are flat, and without `use_orig_params` they are FSDP's own."""

    def __init__(self, model: Any, optimizer: Any, device: str) -> None:
        super().__init__(model, optimizer)
        self._device = device
        wrapper = next(module for module in model.modules() if hasattr(module, "sharding_strategy"))
        self._is_sharded = wrapper.sharding_strategy.name != "NO_SHARD"
        self._group = wrapper.process_group

    def live(self, parameter: Any) -> Any:
        return self._whole(super().live(parameter))

    def master(self, parameter: Any) -> Any:
        return self._whole(super().master(parameter))

    def gradient(self, parameter: Any) -> Any | None:
        return self._whole(super().gradient(parameter))

    def moment(self, parameter: Any, key: str) -> Any | None:
        return self._whole(super().moment(parameter, key))

    def _whole(self, piece: Any | None) -> Any | None:
        """A rank that holds nothing of a parameter has an empty piece of it, and no gradient."""
        if not self._is_sharded:
            return piece
        pieces: list[Any] = [None] * torch.distributed.get_world_size(self._group)
        torch.distributed.all_gather_object(
            pieces, None if piece is None else piece.flatten().cpu().clone(), self._group
        )
        held = [piece for piece in pieces if piece is not None]
        return torch.cat(held).to(self._device) if held else None
