"""Puts a model's small tensors together with one collective, where ZeRO's stages 1 and 2 would take one for each."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..compat import deepspeed_api

_SMALL = 1 << 16  # elements. A larger tensor's collective costs its bytes, and not the call
_MOST = 1 << 22  # elements in all, which are held at once


class SmallTensors:
    """The parameters that are read together. Every rank picks the same ones, and must make the same calls."""

    def __init__(self, parameters: Iterable[Any]) -> None:
        self.members: list[Any] = []
        self._group = None
        room = _MOST
        for parameter in parameters:
            group = deepspeed_api.fragment_group(parameter) if parameter.requires_grad else None
            if group is not None and self._group in (None, group) and parameter.numel() <= min(_SMALL, room):
                self.members.append(parameter)
                self._group = group
                room -= parameter.numel()

    def read(self, fragment: Callable[[Any], Any | None]) -> dict[Any, Any]:
        """By parameter, the sum of the ranks' fragments. Nothing, where there are none."""
        fragments = [fragment(parameter) for parameter in self.members]
        if not fragments or any(part is None for part in fragments):
            return {}
        flat = torch.cat([part.flatten() for part in fragments if part is not None])
        torch.distributed.all_reduce(flat, group=self._group)
        wholes = flat.split([parameter.numel() for parameter in self.members])
        return {parameter: whole.view_as(parameter) for parameter, whole in zip(self.members, wholes, strict=True)}
