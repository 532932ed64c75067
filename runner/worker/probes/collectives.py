"""Counts each step's collectives in torch's dispatcher, which all of them pass, even DDP's that start in C++."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from .base import Probe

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


class CollectivesProbe(Probe):
    """The number of collectives of each kind in a step, and the bytes that they carry."""

    name = "collectives"
    order = 10

    def on_step_begin(self) -> None:
        if self.config.steps_with_costs:
            _counter().reset()

    def on_step_end(self, step: int, applied: bool) -> None:
        if step > self.config.steps_with_costs:
            return
        counter = _counter()
        counts: dict[str, float] = {"collectives": counter.calls.total(), "collective_bytes": counter.bytes}
        counts |= {f"collectives.{kind}": calls for kind, calls in counter.calls.items()}
        self.record_values(step, most=counts)


@contextlib.contextmanager
def not_counted() -> Iterator[None]:
    """Keeps the probes' own collectives out of the count."""
    _CollectiveCounter.paused = True
    try:
        yield
    finally:
        _CollectiveCounter.paused = False


class _CollectiveCounter:
    paused = False

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.bytes = 0
        self._kernels = torch.library.Library("c10d", "IMPL")  # they stay registered for as long as this lives
        for kind, names in _OPERATORS.items():
            for name in names:
                if hasattr(torch.ops.c10d, name):
                    kernel = functools.partial(self._count_and_call, kind, getattr(torch.ops.c10d, name).default)
                    # Every call goes through this key, at which these operators have no kernel of their own.
                    self._kernels.impl(name, kernel, "BackendSelect", with_keyset=True)

    def reset(self) -> None:
        self.calls = Counter()
        self.bytes = 0

    def _count_and_call(self, kind: str, operator: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
        if not self.paused:
            self.calls[kind] += 1
            self.bytes += max(map(_size, arguments))  # the whole message, whether that is the input or the output
        return operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *arguments, **options)


@functools.cache
def _counter() -> _CollectiveCounter:
    """The process has one, since an operator takes only one kernel for a key."""
    return _CollectiveCounter()


def _size(argument: Any) -> int:
    if isinstance(argument, (list, tuple)):
        return sum(map(_size, argument))
    if isinstance(argument, torch.Tensor):
        return int(argument.numel() * argument.element_size())
    return 0
