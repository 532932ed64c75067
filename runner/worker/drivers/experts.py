"""DeepSpeed's two ways of spreading a mixture's experts over the ranks, for a model laid out like Mixtral."""

from __future__ import annotations

import functools
from abc import abstractmethod
from typing import Any

import torch
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

from ...protocol.parallelism import EXPERT_SHARDS
from ..errors import UnsupportedError
from ..state.reader import StateReader
from ..state.renamed_reader import Assemble, Read, RenamedReader, from_each_rank
from . import zero
from .engine import Engine


class _ExpertParallel(Engine):
    """The experts get new parameters. They are read back under the names and in the shapes that were loaded."""

    def load_mixtral(self) -> Any:
        """The model, whose experts must be the stacked tensors of transformers 5."""
        model = self.load_model()
        self._loaded_names = [name for name, _ in model.named_parameters()]
        if model.config.model_type != "mixtral" or "model.layers.0.mlp.experts.down_proj" not in self._loaded_names:
            raise UnsupportedError(f"a cell with parallel={self.spec.parallel} needs a Mixtral of transformers 5")
        return model

    def optimizer_with_expert_groups(self, model: Any) -> Any:
        """ZeRO needs the experts in groups of their own."""
        optimizer = self.build_optimizer(model)
        groups = [group | {"name": f"group {number}"} for number, group in enumerate(optimizer.param_groups)]
        optimizer.param_groups[:] = split_params_into_different_moe_groups_for_optimizer(groups)
        return optimizer

    @abstractmethod
    def router(self, block: Any) -> Any:
        """The weight of a block's router."""

    @abstractmethod
    def own_experts(self, block: Any, part: str, read: Read) -> Any | None:
        """This rank's slice of `gate_up_proj` or `down_proj`."""

    def observe(self) -> None:
        zero.observe(self.wrapped, self.observer, self.context, self.spec, self.wrapped.dp_world_size, self._as_loaded)

    def _as_loaded(self, state: StateReader) -> StateReader:
        return RenamedReader(state, {name: self._assembler(name) for name in self._loaded_names})

    def _assembler(self, name: str) -> Assemble:
        layer, _, within = name.partition(".mlp.")
        if not within:
            return lambda read: read(self.model.get_parameter(name))
        block = self.model.get_submodule(layer).mlp
        if within == "gate.weight":
            return lambda read: read(self.router(block))
        return functools.partial(self._all_experts, block, within.removeprefix("experts."))

    def _all_experts(self, block: Any, part: str, read: Read) -> Any | None:
        slices = from_each_rank(self.own_experts(block, part, read), self.context.device)[:EXPERT_SHARDS]
        return None if slices[0] is None else torch.cat(slices)


class AutoEp(_ExpertParallel):
    """`expert_parallel` in the config has the engine replace the blocks of experts."""

    def make_engine(self) -> Any:
        model = self.load_mixtral()
        return self.initialize(model, optimizer=lambda parameters: self.optimizer_with_expert_groups(model))

    def router(self, block: Any) -> Any:
        return block.router.gate.weight

    def own_experts(self, block: Any, part: str, read: Read) -> Any | None:
        experts = block.experts
        pieces = [read(weight) for weight in ((experts.w2,) if part == "down_proj" else (experts.w1, experts.w3))]
        return None if pieces[0] is None else torch.cat(pieces, dim=1)


class MoeLayers(_ExpertParallel):
    """The script replaces the blocks by `deepspeed.moe.layer.MoE`, set to route as Mixtral does and drop no token."""

    def make_engine(self) -> Any:
        model = self.load_mixtral()
        for layer in model.model.layers:
            layer.mlp = _MoeBlock(layer.mlp, model.config, self.context.rank % EXPERT_SHARDS)
        return self.initialize(model, optimizer=self.optimizer_with_expert_groups(model))

    def router(self, block: Any) -> Any:
        return block.moe.deepspeed_moe.gate.wg.weight

    def own_experts(self, block: Any, part: str, read: Read) -> Any | None:
        pieces = [read(getattr(expert, part).weight) for expert in block.moe.deepspeed_moe.experts.deepspeed_experts]
        return None if pieces[0] is None else torch.stack(pieces)


class _Expert(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.gate_up_proj = torch.nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.down_proj = torch.nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, hidden: Any) -> Any:
        gate, up = self.gate_up_proj(hidden).chunk(2, dim=-1)
        return self.down_proj(torch.nn.functional.silu(gate) * up)


class _MoeBlock(torch.nn.Module):  # type: ignore[misc]
    """Takes the weights of a loaded block: its router, and the experts of that `shard`."""

    def __init__(self, loaded: Any, config: Any, shard: int) -> None:
        super().__init__()
        self.moe = MoE(
            config.hidden_size,
            _Expert(config),
            config.num_local_experts,
            ep_size=EXPERT_SHARDS,
            k=config.num_experts_per_tok,
            drop_tokens=False,
            top2_2nd_expert_sampling=False,
        )
        self.moe.deepspeed_moe.gate.wg.weight.data = loaded.gate.weight.data
        experts = self.moe.deepspeed_moe.experts.deepspeed_experts
        for index, expert in enumerate(experts, start=shard * len(experts)):
            expert.gate_up_proj.weight.data = loaded.experts.gate_up_proj.data[index].clone()
            expert.down_proj.weight.data = loaded.experts.down_proj.data[index].clone()

    def forward(self, hidden: Any) -> Any:
        return self.moe(hidden)[0]
