"""The datasets and samplers of the drivers that have a data loader. With each, a step gets the reference's rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ...protocol.task_specs import TrainingSpec
from ..inputs.rows import MicroBatch, Rows
from . import epochs

Row = dict[str, Any]


class EpochSampler(torch.utils.data.Sampler[int]):  # type: ignore[misc]
    """A script's own sampler. Like any that shuffles by epoch, it repeats itself unless `set_epoch` reaches it."""

    def __init__(self, rows_in_an_epoch: int) -> None:
        self._length = rows_in_an_epoch
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """The libraries must call it, through whatever they have wrapped it in."""
        self.epoch = epoch

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.epoch * self._length, (self.epoch + 1) * self._length))


class RowStream(torch.utils.data.IterableDataset[Row]):  # type: ignore[misc]
    """A dataset that has no length, as a streamed one has none."""

    def __init__(self, rows: list[Row]) -> None:
        self._rows = rows

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows)


class OneStepAnEpoch(torch.utils.data.Dataset[Row]):  # type: ignore[misc]
    """Holds the rows of one step at a time. A library may then shuffle them as it likes, but must use each once."""

    def __init__(self, rows: list[Row], global_batch: int) -> None:
        self._rows = rows
        self._length = global_batch
        self.steps_done = 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Row:
        return self._rows[self.steps_done * self._length + index]


def training_set(rows: Rows, spec: TrainingSpec) -> Any:
    """The dataset of the cell's loop."""
    steps = epochs.steps_per_epoch(spec)
    if spec.loop == "own_sampler":  # the last epoch may be cut short
        return rows.training_set(spec.steps + steps)
    return RowStream(rows.training_set(steps)) if spec.loop == "iterable_dataset" else rows.training_set(steps)


def own_sampler(spec: TrainingSpec) -> EpochSampler | None:
    """The script's own sampler, if the cell's loop has one."""
    return EpochSampler(epochs.steps_per_epoch(spec) * spec.global_batch) if spec.loop == "own_sampler" else None


def through_deepspeed(engine: Any, rows: Rows, steps: range) -> Iterator[list[MicroBatch]]:
    """Each step's micro-batches, from the data loader that the engine builds."""
    from deepspeed.utils import RepeatingLoader

    size = engine.train_micro_batch_size_per_gpu()
    dataset = rows.training_set(steps[-1])
    every_row = torch.arange((steps[0] - 1) * engine.train_batch_size(), len(dataset))
    own_rows = every_row.view(-1, size)[torch.distributed.get_rank() :: rows.replicas].flatten().tolist()
    loader = engine.deepspeed_io(
        torch.utils.data.Subset(dataset, range(len(dataset))),
        pin_memory=False,
        data_sampler=own_rows,
        collate_fn=rows.collate,
        num_local_io_workers=0,
    )
    batches = iter(RepeatingLoader(loader))
    for step in steps:
        yield [
            MicroBatch({name: column.to(engine.device) for name, column in next(batches).items()}, planned.weight)
            for planned in rows.training(step)
        ]
