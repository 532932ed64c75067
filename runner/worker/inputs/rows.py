"""The file of token rows, and how each rank takes its share of a step's global batch from it."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ...protocol.task_specs import TrainingSpec
from ..context import Context
from .layouts import IGNORED

ROWS_FILE = "rows.safetensors"


def file_digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, Any]
    # Its labels over those of an average micro-batch of the step, across ranks. A mean of losses weighted by this
    # is the mean over the global batch's tokens, however the rows were dealt.
    weight: float


class Rows:
    def __init__(self, context: Context, spec: TrainingSpec) -> None:
        path = Path(spec.batches) / ROWS_FILE
        self.digest = file_digest([path])
        self._columns = load_file(path)
        self._device, self._spec = context.device, spec
        one_replica = spec.parallel in ("tp", "autotp")  # every rank works on the same rows
        self._replica, self.replicas = (0, 1) if one_replica else (context.rank, context.world_size)
        self._dealt: dict[int, list[MicroBatch]] = {}
        if spec.timed_steps:  # the runner's own work stays off the clock
            self._dealt = {step: self.training(step) for step in range(1, spec.steps + 1)}

    @property
    def tokens_per_step(self) -> int:
        return self._spec.global_batch * int(self._columns["train.input_ids"].shape[1])

    @property
    def packed(self) -> bool:
        return "train.position_ids" in self._columns

    @property
    def accumulation(self) -> int:
        return self._spec.global_batch // (self._spec.micro_batch * self.replicas)

    def training(self, step: int) -> list[MicroBatch]:
        return self._dealt.get(step) or self._deal("train", self._of_step(step))

    def evaluation(self) -> list[MicroBatch]:
        return self._deal("eval", list(range(self._spec.global_batch)))

    def held_out(self, count: int) -> Any:
        """The same token rows on every rank."""
        return self._columns["eval.input_ids"][:count].to(self._device)

    def training_set(self, steps: int) -> list[dict[str, Any]]:
        """For a data loader, which gives each step the same global batch if it keeps this order."""
        return [self._take("train", row) for step in range(1, steps + 1) for row in self._of_step(step)]

    def evaluation_set(self) -> list[dict[str, Any]]:
        return [self._take("eval", row) for row in range(self._spec.global_batch)]

    def _of_step(self, step: int) -> list[int]:
        size, stored = self._spec.global_batch, len(self._columns["train.input_ids"])
        rows = [row % stored for row in range((step - 1) * size, step * size)]  # a timed run can outlast the rows
        if self._spec.row_order:
            random.Random(f"{self._spec.row_order} {rows[0]}").shuffle(rows)
        return rows

    def _deal(self, split: str, rows: list[int]) -> list[MicroBatch]:
        parts = torch.tensor(rows).split(self._spec.micro_batch)
        labelled = [int((self._columns[f"{split}.labels"][part, 1:] != IGNORED).sum()) for part in parts]
        return [
            MicroBatch(
                {name: column.to(self._device) for name, column in self._take(split, parts[index]).items()},
                labelled[index] * len(parts) / sum(labelled),
            )
            for index in range(self._replica, len(parts), self.replicas)
        ]

    def _take(self, split: str, rows: Any) -> dict[str, Any]:
        prefix = f"{split}."
        return {name.removeprefix(prefix): one[rows] for name, one in self._columns.items() if name.startswith(prefix)}
