"""A DeepSpeed engine's state at stages 1 and 2, where DeepSpeed's own readers give the wrong tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..compat import deepspeed_api, flat_partitions
from ..compat.flat_partitions import FlatPartitions
from ..context import Context
from .deepspeed_reader import DeepSpeedReader
from .fingerprint import squared_norm
from .reader import StateReader

_READERS_ARE_WRONG = (
    "DeepSpeed's safe_get_full_fp32_param disagrees with the weights in use, as it can under round_robin_gradients or "
    "after a universal checkpoint. The optimizer's partitions agree with them, and were read in its place."
)


def checked_reader(engine: Any, context: Context) -> StateReader:
    """The reader whose master weights equal the weights in use. Call it on every rank, between updates.

    Where neither's do, the masters are really wrong, and DeepSpeed's own readers show that.
    """
    usual = DeepSpeedReader(engine, context.device)
    if not flat_partitions.exist_in(engine):
        return usual
    if _on_every_rank(lambda: flat_partitions.mapped_masters_match(engine.module.parameters()), context):
        return usual
    if not _on_every_rank(lambda: FlatPartitions(engine).masters_match(), context):
        return usual
    context.recorder.write("facts", assumed=[_READERS_ARE_WRONG])
    return PartitionReader(engine)


def _on_every_rank(check: Callable[[], bool], context: Context) -> bool:
    try:
        holds = check()
    except Exception:  # it reads what a release may change, and every rank must still reach the collective
        holds = False
    answers = torch.tensor([float(holds)], device=context.device)
    torch.distributed.all_reduce(answers, op=torch.distributed.ReduceOp.MIN)
    return bool(answers.item())


class PartitionReader(StateReader):
    """Reads the optimizer's flat partitions directly."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine.module, deepspeed_api.torch_optimizer(engine))
        self._engine = engine
        self._partitions = FlatPartitions(engine)
        self._accumulated = deepspeed_api.accumulated_gradients(engine)
        self.shards_gradients = not self._accumulated

    def master(self, parameter: Any) -> Any:
        if parameter not in self._partitions.fragments:  # it is frozen
            return parameter.detach()
        return self._partitions.whole(parameter, self._partitions.master(parameter))

    def gradient(self, parameter: Any) -> Any | None:
        if parameter not in self._partitions.fragments:
            return None
        if self._accumulated:
            return self._accumulated[parameter].view_as(parameter).clone()
        whole = self._partitions.whole(parameter, self._partitions.gradient(parameter))
        return whole.div_(deepspeed_api.loss_scale(self._engine))

    def shard_squares(self) -> float:
        shards = (self._partitions.gradient(parameter) for parameter in self._partitions.fragments)
        return sum(map(squared_norm, shards)) / deepspeed_api.loss_scale(self._engine) ** 2

    def moment(self, parameter: Any, key: str) -> Any | None:
        part = self._partitions.moment(parameter, key) if parameter in self._partitions.fragments else None
        return None if part is None else self._partitions.whole(parameter, part)
