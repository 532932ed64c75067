"""The file of token rows, and how each rank takes its share of a step's global batch from it."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from ...protocol import parallelism
from ...protocol.task_specs import TrainingSpec
from .. import objectives
from ..context import Context
from . import trl_rows
from .row_format import as_batch

ROWS_FILE = "rows.safetensors"
STEPS_IN_AN_UNEVEN_EPOCH = 3  # of which the last has half the rows


def file_digest(paths: Iterable[Path]) -> str:
    """One digest of the contents of all these files."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    return digest.hexdigest()[:16]


class MicroBatch(NamedTuple):
    """The input of one forward pass."""

    inputs: dict[str, Any]
    # Its labels over those of an average micro-batch of the step, across ranks. A mean of losses weighted by this
    # is the mean over the global batch's tokens, however the rows were split.
    weight: float


class Rows:
    """Gives this rank its share of each global batch. Every way of sharing gives a step the same rows."""

    def __init__(self, context: Context, spec: TrainingSpec, dtype: Any) -> None:
        """`dtype` is that of the images and sounds in a batch."""
        path = Path(spec.batches) / ROWS_FILE
        self.digest = file_digest([path])
        self._columns = load_file(path)
        self._device = context.device
        self._spec = spec
        self._dtype = dtype
        self._objective = objectives.of(spec.weights)
        if spec.trl:
            self._columns = trl_rows.with_their_endings(self._columns, spec.trl)
        self.replicas = parallelism.replicas(spec.parallel, context.world_size)
        self._replica = context.rank % self.replicas
        self._prepared: dict[int, list[MicroBatch]] = {}
        if spec.is_undisturbed:  # making the batches takes time, and copying them waits for the device
            self._prepared = {step: self.training(step) for step in range(1, spec.steps + 1)}

    @property
    def tokens_per_step(self) -> int:
        """Over all ranks, with padding."""
        text = self._columns.get("train.input_ids", self._columns["train.labels"])
        return self._spec.global_batch * int(text.shape[1])

    @property
    def packed(self) -> bool:
        """Whether a row holds several documents."""
        return "train.position_ids" in self._columns

    @property
    def accumulation(self) -> int:
        """How many micro-batches this rank takes in a step."""
        return self._spec.global_batch // (self._spec.micro_batch * self.replicas)

    def training(self, step: int) -> list[MicroBatch]:
        """This rank's micro-batches for a step, counted from 1."""
        return self._prepared.get(step) or self._micro_batches("train", self._rows_of_step(step))

    def evaluation(self) -> list[MicroBatch]:
        """This rank's micro-batches of the held-out rows."""
        return self._micro_batches("eval", list(range(self._spec.global_batch)))

    def held_out(self, count: int) -> Any:
        """The tokens of the first held-out rows, the same on every rank."""
        return self._columns["eval.input_ids"][:count].to(self._device)

    def training_set(self, steps: int) -> list[dict[str, Any]]:
        """All rows, for a data loader. If it keeps this order, each step gets the same global batch."""
        return [self._take("train", row) for step in range(1, steps + 1) for row in self._rows_of_step(step)]

    def evaluation_set(self) -> list[dict[str, Any]]:
        """All held-out rows, for a data loader."""
        return [self._take("eval", row) for row in range(self._spec.global_batch)]

    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Makes a batch of rows from `training_set` or `evaluation_set`."""
        return as_batch(torch.utils.data.default_collate(rows), self._dtype)

    def _rows_of_step(self, step: int) -> list[int]:
        size = self._spec.global_batch
        stored = len(self._columns["train.labels"])
        if self._spec.loop == "uneven_epochs":
            step = (step - 1) % STEPS_IN_AN_UNEVEN_EPOCH + 1
        rows = [row % stored for row in range((step - 1) * size, step * size)]  # a timed run can outlast the rows
        if self._spec.loop == "uneven_epochs" and step == STEPS_IN_AN_UNEVEN_EPOCH:
            size //= 2
            rows = rows[:size]
        if not self._spec.row_order:
            return rows
        order = random.Random(f"{self._spec.row_order} {rows[0]}")
        kept_together = self._spec.micro_batch if self._spec.keeps_micro_batches else size
        parts = [rows[start : start + kept_together] for start in range(0, size, kept_together)]
        for part in parts:
            order.shuffle(part)
        order.shuffle(parts)
        return [row for part in parts for row in part]

    def _micro_batches(self, split: str, rows: list[int]) -> list[MicroBatch]:
        parts = torch.tensor(rows).split(self._spec.micro_batch)
        count_labels = len if self._spec.trl == "dpo" else self._objective.count_labels  # DPO's is a mean over pairs
        label_counts = [count_labels(self._columns[f"{split}.labels"][part]) for part in parts]
        return [
            MicroBatch(self._batch(split, parts[index]), label_counts[index] * len(parts) / sum(label_counts))
            for index in range(self._replica, len(parts), self.replicas)
        ]

    def _batch(self, split: str, rows: Any) -> dict[str, Any]:
        batch = as_batch(self._take(split, rows), self._dtype)
        return {name: column.to(self._device) for name, column in batch.items()}

    def _take(self, split: str, rows: Any) -> dict[str, Any]:
        prefix = f"{split}."
        return {
            name.removeprefix(prefix): column[rows] for name, column in self._columns.items() if name.startswith(prefix)
        }
