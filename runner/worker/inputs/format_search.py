"""Finds the format of rows that a model takes, by running it on each that its objective proposes."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ..errors import UnusableError, one_line
from ..objectives.base import Objective
from . import corpus
from .layouts import Columns, TokenSequence
from .row_format import RowFormat, as_batch

_ROWS = 2
_LIKELY_PLACEHOLDERS = (64, 32, 16, 8, 4, 2, 1)  # the most first, since some models take too few without complaint
_MOST_PLACEHOLDERS = 16384


def find(model: Any, objective: type[Objective], length: int) -> RowFormat:
    """Raises `UnusableError` if the model takes none, with its complaint about the one that it got furthest with."""
    complaints: dict[tuple[int, bool], str] = {}  # by how many modules had run, and whether the placeholders fitted
    for proposed in objective.row_formats(model):
        counts = list(_LIKELY_PLACEHOLDERS) if proposed.placeholder is not None else [0]
        tried = set()
        while counts:
            row_format = replace(proposed, placeholders=counts[0])
            tried.add(counts[0])
            with torch.no_grad(), _finished_modules() as finished:
                try:
                    _check(model, objective(row_format), length)
                    return row_format
                except Exception as error:  # a model refuses an input with any kind of error
                    hints = _hints(error) if proposed.placeholder is not None else []
                    complaints[len(finished), not hints] = one_line(error)
            last_resort = range(1, _LIKELY_PLACEHOLDERS[0]) if hints else ()  # some models state a wrong number
            counts = [count for count in dict.fromkeys((*hints, *counts, *last_resort)) if count not in tried]
    name = type(model).__name__
    if not complaints:
        raise UnusableError(f"{name} has no argument for an image or a sound that the runner knows.")
    raise UnusableError(f"{name} takes none of the batches that the runner can make ({complaints[max(complaints)]}).")


def example(objective: Objective, rows: int, length: int, seed: str) -> Columns:
    """Even rows of the built-in text, with a byte for a token."""
    texts = corpus.documents(seed, shifted=False)
    documents: Iterator[TokenSequence] = (TokenSequence(text.encode(), len(text) // 2) for text in texts)
    return objective.lay_out("even", documents, rows, length)


def _check(model: Any, objective: Objective, length: int) -> None:
    batch = as_batch(example(objective, _ROWS, length, "format"), torch.float32)
    outputs = model(**batch)
    if outputs.loss is None:
        raise ValueError("it returns no loss")
    if not objective.reference_loss(model, batch, torch.float32).isfinite():
        raise ValueError("its loss is not finite")
    if objective.row_format.media:
        other_media = {name: column / 2 if column.is_floating_point() else column for name, column in batch.items()}
        if torch.equal(model(**other_media).logits, outputs.logits):
            raise ValueError("its output does not depend on the image or the sound")


def _hints(error: Exception) -> list[int]:
    """A model that is given the wrong number of placeholders says how many features it has, for a row or for all."""
    stated = re.search(r"(?i)features\D{0,16}(\d+)", str(error))
    features = int(stated[1]) if stated else 0
    return [count for count in (features // _ROWS, features) if 0 < count <= _MOST_PLACEHOLDERS]


@contextlib.contextmanager
def _finished_modules() -> Iterator[list[Any]]:
    """A list that grows by each module whose forward pass ends within the block."""
    finished: list[Any] = []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: finished.append(module)):
        yield finished
