"""DeepSpeed's pipeline engine, over the layers of a decoder like Llama."""

from __future__ import annotations

import functools
from typing import Any

from ...protocol.parallelism import PIPELINE_STAGES
from ..inputs.rows import MicroBatch
from ..loops.pipeline_layers import as_a_pipeline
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
        module = as_a_pipeline(model, PIPELINE_STAGES, checkpoints=self.spec.checkpointing != "none")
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
