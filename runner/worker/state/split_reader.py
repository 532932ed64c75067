"""Tensors that tensor parallelism or FSDP2 has split over the ranks, put together again."""

from __future__ import annotations

from typing import Any

import torch

from .reader import StateReader


class SplitReader(StateReader):
    """Wraps the reader of one rank's parts. `shapes` has each parameter's whole shape, by name."""

    def __init__(self, parts: StateReader, shapes: dict[str, Any]) -> None:
        super().__init__(parts.model, parts.optimizer)
        self._parts = parts
        self._shapes = {parameter: shapes.get(name, parameter.shape) for name, parameter in parts.parameters()}

    def live(self, parameter: Any) -> Any:
        return self._whole(parameter, self._parts.live(parameter))

    def master(self, parameter: Any) -> Any:
        return self._whole(parameter, self._parts.master(parameter))

    def gradient(self, parameter: Any) -> Any | None:
        return self._whole(parameter, self._parts.gradient(parameter))

    def moment(self, parameter: Any, key: str) -> Any | None:
        return self._whole(parameter, self._parts.moment(parameter, key))

    def _whole(self, parameter: Any, part: Any) -> Any:
        if hasattr(part, "full_tensor"):
            return part.full_tensor()
        if part is None or part.shape == self._shapes[parameter]:
            return part
        axis = next(axis for axis, size in enumerate(part.shape) if size != self._shapes[parameter][axis])
        parts = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(parts, part.cpu())  # the parts may differ in size
        return torch.cat(parts, axis).to(part.device)
