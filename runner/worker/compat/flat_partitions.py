"""The flat buffers of ZeRO's stages 1 and 2, read without DeepSpeed's own map from parameters to fragments.

That map assumes the model's order of parameters, which `round_robin_gradients` changes. And through 0.19.6, loading a
universal checkpoint points it at one of Adam's moments. Each parameter is a view of its group's buffer, so its true
place can be told from its address.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from . import deepspeed_api


@dataclass(frozen=True)
class Fragment:
    """The part of a parameter that lies in this rank's partition. It may be empty."""

    group: int
    start_in_parameter: int
    start_in_partition: int
    size: int


def exist_in(engine: Any) -> bool:
    """Whether the engine keeps its weights in such buffers."""
    is_sharded = engine.zero_optimization_stage() in (1, 2)
    return is_sharded and (hasattr(engine.optimizer, "bit16_groups") or deepspeed_api.uses_bf16_optimizer(engine))


def mapped_masters_match(parameters: Iterable[Any]) -> bool:
    """Whether, on this rank, the fragments that DeepSpeed's map points to hold the weights in use."""
    for parameter in parameters:
        mapping = getattr(parameter, "_hp_mapping", None)
        if mapping is not None and not _equals_live_weights(
            mapping.hp_fragment, parameter, mapping.lp_fragment_address.start
        ):
            return False
    return True


class FlatPartitions:
    """Reads this rank's fragment of each trained parameter from the engine's flat buffers."""

    def __init__(self, engine: Any) -> None:
        self._zero = engine.optimizer
        self._states = deepspeed_api.torch_optimizer(engine).state
        self._partitions = deepspeed_api.master_partitions(engine)
        self.fragments: dict[Any, Fragment] = {}
        if deepspeed_api.uses_bf16_optimizer(engine):
            groups, buffers = self._zero.bf16_groups, self._zero.bf16_groups_flat
        else:
            groups, buffers = self._zero.bit16_groups, self._zero.bit16_groups_flat
        for group, (parameters, flat) in enumerate(zip(groups, buffers, strict=True)):
            ranks = self._zero.real_dp_process_group[group]
            size = flat.numel() // torch.distributed.get_world_size(ranks)
            first = size * torch.distributed.get_rank(ranks)
            for parameter in parameters:
                offset = (parameter.data_ptr() - flat.data_ptr()) // flat.element_size()
                start = max(offset, first)
                end = min(offset + parameter.numel(), first + size)
                self.fragments[parameter] = (
                    Fragment(group, start - offset, start - first, end - start)
                    if start < end
                    else Fragment(group, 0, 0, 0)
                )

    def masters_match(self) -> bool:
        """Whether, on this rank, the fragments hold the weights in use."""
        return all(
            _equals_live_weights(self.master(parameter), parameter, fragment.start_in_parameter)
            for parameter, fragment in self.fragments.items()
        )

    def master(self, parameter: Any) -> Any:
        """This rank's fragment of the master weights."""
        return self._cut(parameter, self._masters(parameter).detach())

    def moment(self, parameter: Any, key: str) -> Any | None:
        """This rank's fragment of one of Adam's moments, or None if the optimizer has no such state."""
        state = self._states.get(self._masters(parameter), {})
        return self._cut(parameter, state[key]) if key in state else None

    def gradient(self, parameter: Any) -> Any:
        """This rank's fragment of the gradient, with the loss scale.

        Without offload, the partition's gradient is a list of its fragments and paddings.
        """
        fragment = self.fragments[parameter]
        if self._zero.cpu_offload:
            return self._cut(parameter, self._masters(parameter).grad)
        start = fragment.start_in_partition
        for piece in self._zero.averaged_gradients[fragment.group]:
            if start < piece.numel():
                return piece.flatten().narrow(0, start, fragment.size)
            start -= piece.numel()
        raise IndexError("the partition's gradients end before this parameter's")

    def whole(self, parameter: Any, part: Any) -> Any:
        """Puts the ranks' fragments together. Every rank must call it."""
        fragment = self.fragments[parameter]
        whole = torch.zeros(parameter.numel(), dtype=torch.float32, device=parameter.device)
        whole.narrow(0, fragment.start_in_parameter, fragment.size).copy_(part)
        torch.distributed.all_reduce(whole, group=self._zero.real_dp_process_group[fragment.group])
        return whole.view_as(parameter)

    def _masters(self, parameter: Any) -> Any:
        return self._partitions[self.fragments[parameter].group]

    def _cut(self, parameter: Any, partition: Any) -> Any:
        fragment = self.fragments[parameter]
        return partition.narrow(0, fragment.start_in_partition, fragment.size)


def _equals_live_weights(masters: Any, parameter: Any, start: int) -> bool:
    live = parameter.detach().flatten().narrow(0, start, masters.numel())
    return bool(torch.equal(masters.detach().to(live), live))
