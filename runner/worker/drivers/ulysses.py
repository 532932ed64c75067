"""DeepSpeed's Ulysses sequence parallelism: each rank takes a part of every row."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed.nn

from ...protocol import model_loading
from ..compat import support
from ..errors import UnsupportedError
from ..inputs.layouts import IGNORED
from ..inputs.rows import MicroBatch
from . import zero
from .engine import Engine

_MODULE = "deepspeed.runtime.sequence_parallel.ulysses_sp"


class Ulysses(Engine):
    """It follows DeepSpeed's tutorial for transformers' models."""

    def make_engine(self) -> Any:
        attention = support.require(_MODULE, "UlyssesSPAttentionHF", "Ulysses")
        length = self.rows.held_out(1).shape[1]
        if length % self.context.world_size:
            raise UnsupportedError(
                f"parallel=ulysses cannot split seq_len={length} over {self.context.world_size} ranks"
            )
        takes = inspect.signature(attention.register_with_transformers).parameters
        self._groups = attention.register_with_transformers(
            model_name_or_path=self.spec.weights,
            core_attn_implementation=model_loading.attention(self.spec.attention, has_sdpa=True),
            sequence_parallel_size=self.context.world_size,
            micro_batch_size=self.spec.micro_batch,
            **{"seq_length" if "seq_length" in takes else "max_length": length},
        )
        return self.initialize(self.load_model(), mpu=self._groups)

    def observe(self) -> None:
        zero.observe(
            self.wrapped, self.observer, self.context, self.spec, self._groups.get_sequence_parallel_world_size()
        )

    def batches_of(self, steps: range) -> Iterator[list[MicroBatch]]:
        split = self._split([micro for step in steps for micro in self.rows.training(step)])
        return (list(itertools.islice(split, self.rows.accumulation)) for _ in steps)

    def evaluate(self) -> float:
        with self.evaluating():
            return self.mean_loss(self.wrapped, list(self._split(self.rows.evaluation())))

    def training_loss(self, micro: MicroBatch) -> Any:
        return self.loss(self.wrapped, micro)

    def loss(self, model: Any, micro: MicroBatch) -> Any:
        """The mean over the whole rows, the same on every rank."""
        inputs = dict(micro.inputs)
        labels = inputs.pop("shift_labels")
        logits = model(**inputs).logits.float()
        total = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        group = self._groups.get_sequence_parallel_group()
        totals = torch.distributed.nn.functional.all_gather(total, group=group)
        counts = torch.distributed.nn.functional.all_gather((labels != IGNORED).sum(), group=group)
        return sum(totals) / sum(counts)

    def _split(self, micro_batches: list[MicroBatch]) -> Iterator[MicroBatch]:
        """Each rank loads some of the micro-batches, and DeepSpeed gives every rank its part of each."""
        ranks = self.context.world_size
        padded = [*micro_batches, *[micro_batches[0]] * (-len(micro_batches) % ranks)]
        loaded = [_with_positions(micro.inputs) for micro in padded[self.context.rank :: ranks]]
        adapter = support.require(_MODULE, "UlyssesSPDataLoaderAdapter", "Ulysses")(
            loaded, self.context.rank, self._groups.get_sequence_parallel_group(), ranks, self.wrapped.device
        )
        for inputs in itertools.islice(adapter, len(micro_batches)):
            yield MicroBatch({name: column.to(self.context.device) for name, column in inputs.items()}, 1.0)


def _with_positions(inputs: dict[str, Any]) -> dict[str, Any]:
    rows, length = inputs["input_ids"].shape
    return inputs | {"position_ids": torch.arange(length).repeat(rows, 1)}
