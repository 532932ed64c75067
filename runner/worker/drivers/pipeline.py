"""DeepSpeed's pipeline engine, over the layers of a decoder like Llama."""

from __future__ import annotations

import functools
from typing import Any

import torch
from deepspeed.pipe import PipelineModule, TiedLayerSpec

from ...protocol.parallelism import PIPELINE_STAGES
from ..inputs.rows import MicroBatch
from ..loops.base import next_token_loss
from ..state.reader import StateReader
from ..state.renamed_reader import Read, RenamedReader, from_each_rank
from . import recipe, zero
from .driver import unread
from .engine import Engine


class Pipeline(Engine):
    """Every rank loads the whole model, and keeps the layers of its stage."""

    def make_engine(self) -> Any:
        model = recipe.load_base_model(self.spec).train()
        self._loaded = dict(model.named_parameters())
        decoder = model.model
        first, last = decoder.embed_tokens, model.lm_head
        if first.weight is last.weight:
            first = TiedLayerSpec("embedding", _Built, decoder.embed_tokens, tied_weight_attr=["layer.weight"])
            last = TiedLayerSpec(
                "embedding", _Built, decoder.embed_tokens, forward_fn=_Built.logits, tied_weight_attr=["layer.weight"]
            )
        module = PipelineModule(
            [first, *(_Block(layer, decoder.rotary_emb) for layer in decoder.layers), decoder.norm, last],
            num_stages=PIPELINE_STAGES,
            loss_fn=next_token_loss,
            activation_checkpoint_interval=int(self.spec.checkpointing != "none"),
            checkpointable_layers=[_Block.__name__],
        )
        held = set(module.parameters())
        of_this_stage = _Named({name: weight for name, weight in self._loaded.items() if weight in held})
        return self.initialize(module, optimizer=self.build_optimizer(of_this_stage))

    def observe(self) -> None:
        world_size = self.wrapped.dp_world_size * self.wrapped.num_stages
        zero.observe(self.wrapped, self.observer, self.context, self.spec, world_size, self._as_loaded)

    def take_step(self, step: int, planned: list[MicroBatch]) -> Any:
        return unread(self.wrapped.train_batch(_as_pairs(planned)))

    def evaluate(self) -> float:
        return float(self.wrapped.eval_batch(_as_pairs(self.rows.evaluation())))

    def _as_loaded(self, state: StateReader) -> StateReader:
        held = set(self.wrapped.module.parameters())

        def from_its_stage(parameter: Any, read: Read) -> Any:
            own = read(parameter) if parameter in held else None
            of_any_rank = [tensor for tensor in from_each_rank(own, self.context.device) if tensor is not None]
            return own if own is not None else next(iter(of_any_rank), None)

        return RenamedReader(
            state, {name: functools.partial(from_its_stage, weight) for name, weight in self._loaded.items()}
        )


def _as_pairs(micro_batches: list[MicroBatch]) -> Any:
    return iter([(micro.inputs["input_ids"], micro.inputs["labels"]) for micro in micro_batches])


class _Named:
    """Parameters under the names that decide their weight decay."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self.named_parameters = parameters.items


class _Block(torch.nn.Module):  # type: ignore[misc]
    """A decoder layer that takes and returns one tensor. With no mask, its attention is causal."""

    def __init__(self, layer: Any, rotary: Any) -> None:
        super().__init__()
        self.layer = layer
        self.rotary = rotary

    def forward(self, hidden: Any) -> Any:
        positions = torch.arange(hidden.shape[1], device=hidden.device)[None]
        output = self.layer(hidden, attention_mask=None, position_embeddings=self.rotary(hidden, positions))
        return output[0] if isinstance(output, tuple) else output


class _Built(torch.nn.Module):  # type: ignore[misc]
    """An embedding that is already loaded, for a spec that builds its layer."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, tokens: Any) -> Any:
        return self.layer(tokens)

    def logits(self, hidden: Any) -> Any:
        return torch.nn.functional.linear(hidden, self.layer.weight)
