"""A DeepSpeed engine's state, read through the functions that DeepSpeed offers for it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad, safe_get_full_optimizer_state

from ..compat import deepspeed_api
from .fingerprint import squared_norm
from .reader import StateReader
from .small_tensors import SmallTensors


class DeepSpeedReader(StateReader):
    """Reads an engine at any ZeRO stage."""

    def __init__(self, engine: Any, device: str) -> None:
        super().__init__(engine.module, deepspeed_api.torch_optimizer(engine), deepspeed_api.unsharded_masters(engine))
        self._engine = engine
        self._device = device
        self._accumulated = deepspeed_api.accumulated_gradients(engine)
        self.shards_gradients = engine.zero_optimization_stage() > 0 and not self._accumulated
        in_fragments = engine.zero_optimization_stage() in (1, 2)
        self._small_tensors = SmallTensors(parameter for _, parameter in self.parameters() if in_fragments)
        self._small_tensors_agree: bool | None = None

    def live(self, parameter: Any) -> Any:
        if hasattr(parameter, "ds_id") and hasattr(parameter, "comm_dtype"):  # torch_autocast would gather it rounded
            return deepspeed_api.gather_shards(parameter, self._device)
        # One at a time: through 0.19.6, a gather of several waits only for its last transfer.
        with deepspeed.zero.GatheredParameters([parameter], enabled=hasattr(parameter, "ds_id")):
            return parameter.detach().clone()

    def master(self, parameter: Any) -> Any:
        whole = safe_get_full_fp32_param(parameter) if parameter.requires_grad else None
        if whole is not None:
            return whole
        if hasattr(parameter, "ds_id"):
            return deepspeed_api.gather_shards(parameter, self._device)
        return super().master(parameter)

    def masters(self) -> Iterator[Any]:
        """Reads the small tensors together, once that has been seen to agree with `master` on this release."""
        known = self._small_tensors.read(deepspeed_api.master_fragment) if self._small_tensors_agree else {}
        if self._small_tensors_agree is None:
            known = {parameter: self.master(parameter) for parameter in self._small_tensors.members}
            read_together = self._small_tensors.read(_fragment_or_nan)
            self._small_tensors_agree = all(
                torch.equal(known[parameter], read_together[parameter]) for parameter in known
            )
        return (
            known[parameter] if parameter in known else self.master(parameter) for _, parameter in self.parameters()
        )

    def gradient(self, parameter: Any) -> Any | None:
        if parameter in self._accumulated:
            return self._accumulated[parameter].view_as(parameter).clone()
        whole = safe_get_full_grad(parameter) if parameter.requires_grad else None
        if whole is None:
            return None
        scale = deepspeed_api.loss_scale(self._engine)
        return whole.float() if scale == 1 else whole.to(torch.float32, copy=True).div_(scale)

    def shard_squares(self) -> float:
        shards = (
            deepspeed_api.gradient_shard(parameter) for _, parameter in self.parameters() if parameter.requires_grad
        )
        squares = sum(squared_norm(shard) for shard in shards if shard is not None)
        return squares / deepspeed_api.loss_scale(self._engine) ** 2

    def moment(self, parameter: Any, key: str) -> Any | None:
        if not parameter.requires_grad or "betas" not in self.optimizer.defaults:
            return None
        if self._engine.zero_optimization_stage() in (1, 2):
            return deepspeed_api.partitioned_moment(self._engine, parameter, key)
        whole = safe_get_full_optimizer_state(parameter, key)
        return super().moment(parameter, key) if whole is None else whole

    def moments(self, key: str) -> Iterator[Any | None]:
        known = {}
        if "betas" in self.optimizer.defaults:
            known = self._small_tensors.read(
                lambda parameter: deepspeed_api.moment_fragment(self._engine, parameter, key)
            )
        return (
            known[parameter] if parameter in known else self.moment(parameter, key)
            for _, parameter in self.parameters()
        )


def _fragment_or_nan(parameter: Any) -> Any:
    """NaN where the read fails, so that every rank learns of a failure on one."""
    try:
        return deepspeed_api.master_fragment(parameter)
    except Exception:
        return torch.full_like(parameter, torch.nan, dtype=torch.float32)
