"""The file of token rows, and how each rank takes its share of a step's global batch from it."""

from __future__ import annotations

import hashlib
import itertools
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ..context import Context
from ..protocol import Training

ROWS_FILE = "rows.safetensors"
IGNORED = -100


def fill_rows(documents: Iterable[Sequence[int]], rows: int, length: int) -> Any:
    tokens = list(itertools.islice(itertools.chain.from_iterable(documents), rows * length))
    return torch.tensor(tokens).view(rows, length)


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
    def __init__(self, context: Context, spec: Training) -> None:
        path = Path(spec.batches) / ROWS_FILE
        self.digest = file_digest([path])
        self._columns = load_file(path)
        self._context, self._spec = context, spec

    @property
    def tokens_per_step(self) -> int:
        return self._spec.global_batch * int(self._columns["train.input_ids"].shape[1])

    def training(self, step: int) -> list[MicroBatch]:
        size = self._spec.global_batch
        return self._deal("train", list(range((step - 1) * size, step * size)))

    def evaluation(self) -> list[MicroBatch]:
        return self._deal("eval", list(range(self._spec.global_batch)))

    def _deal(self, split: str, rows: list[int]) -> list[MicroBatch]:
        if self._spec.row_order:
            random.Random(f"{self._spec.row_order} {rows[0]}").shuffle(rows)
        parts = torch.tensor(rows).split(self._spec.micro_batch)
        labelled = [int((self._columns[f"{split}.labels"][part, 1:] != IGNORED).sum()) for part in parts]
        return [
            MicroBatch(self._take(split, parts[index]), labelled[index] * len(parts) / sum(labelled))
            for index in range(self._context.rank, len(parts), self._context.world_size)
        ]

    def _take(self, split: str, rows: Any) -> dict[str, Any]:
        return {
            name.partition(".")[2]: column[rows].to(self._context.device)
            for name, column in self._columns.items()
            if name.startswith(f"{split}.")
        }
