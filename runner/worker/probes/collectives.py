"""Counts collectives where they all pass, in torch's dispatcher. That includes DDP's, which start in C++."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import torch

# c10d's operators, by the names that people use. A release may lack some.
_OPERATORS = {
    "all_reduce": ("allreduce_", "allreduce_coalesced_"),
    "all_gather": ("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    "reduce_scatter": ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    "all_to_all": ("alltoall_", "alltoall_base_"),
    "broadcast": ("broadcast_",),
    "reduce": ("reduce_",),
    "gather": ("gather_",),
    "scatter": ("scatter_",),
    "send": ("send",),
    "barrier": ("barrier",),
}


class CollectiveCounter:
    def __init__(self) -> None:
        self.counting = False
        self.calls, self.bytes = Counter[str](), 0
        self._library = torch.library.Library("c10d", "IMPL")  # the kernels last as long as this does
        for kind, names in _OPERATORS.items():
            for name in filter(functools.partial(hasattr, torch.ops.c10d), names):
                kernel = functools.partial(self._pass_on, kind, getattr(torch.ops.c10d, name).default)
                # Every call goes through this key, at which these operators have no kernel of their own.
                self._library.impl(name, kernel, "BackendSelect", with_keyset=True)

    def begin(self) -> None:
        self.counting, self.calls, self.bytes = True, Counter(), 0

    def _pass_on(self, kind: str, operator: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
        if self.counting:
            self.calls[kind] += 1
            self.bytes += max(map(_size, arguments))  # the whole message, whether that is the input or the output
        return operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *arguments, **options)


@functools.cache
def tally() -> CollectiveCounter:
    return CollectiveCounter()


def _size(argument: Any) -> int:
    if isinstance(argument, (list, tuple)):
        return sum(map(_size, argument))
    return argument.numel() * argument.element_size() if isinstance(argument, torch.Tensor) else 0
