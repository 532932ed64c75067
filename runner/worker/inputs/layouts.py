"""The ways of laying documents out in rows of one length. Every row has at least one label."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

IGNORED = -100
Columns = dict[str, Any]


@dataclass(frozen=True)
class TokenSequence:
    """One tokenised document."""

    tokens: Sequence[int]  # at least two
    prompt: int = 0  # how many of them are not learnt from, in a padded row


def even(documents: Iterator[TokenSequence], rows: int, length: int) -> Columns:
    """One stream of text, cut into rows, with every token a label."""
    stream = itertools.chain.from_iterable(document.tokens for document in documents)
    tokens = torch.tensor(list(itertools.islice(stream, rows * length))).view(rows, length)
    return {"input_ids": tokens, "labels": tokens.clone()}


def padded(documents: Iterator[TokenSequence], rows: int, length: int) -> Columns:
    """A document to a row, so that rows have uneven numbers of labels."""
    tokens = torch.zeros(rows, length, dtype=torch.long)
    mask = torch.zeros(rows, length, dtype=torch.long)
    labels = torch.full((rows, length), IGNORED)
    for row, document in zip(range(rows), documents, strict=False):
        start = max(0, min(document.prompt - length // 2, len(document.tokens) - length))  # keep the answer in view
        kept = torch.tensor(list(document.tokens[start : start + length]))
        prompt = min(document.prompt - start, len(kept) - 1)
        tokens[row, : len(kept)] = kept
        mask[row, : len(kept)] = 1
        labels[row, prompt : len(kept)] = kept[prompt:]
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def packed(documents: Iterator[TokenSequence], rows: int, length: int) -> Columns:
    """Several documents to a row, which only their restarting positions keep apart."""
    tokens: list[int] = []
    positions: list[int] = []
    for _ in range(rows):
        room = length
        while room:
            piece = next(documents).tokens[:room]
            tokens += piece
            positions += range(len(piece))
            room -= len(piece)
    input_ids, position_ids = (torch.tensor(column).view(rows, length) for column in (tokens, positions))
    labels = input_ids.masked_fill(position_ids == 0, IGNORED)
    return {"input_ids": input_ids, "position_ids": position_ids, "labels": labels}


def row_length(columns: Columns, row: int) -> int:
    """The tokens of an even or a padded row, without its padding."""
    return int(columns["attention_mask"][row].sum() if "attention_mask" in columns else len(columns["input_ids"][row]))


def unpacked(columns: Columns) -> Columns:
    """The documents of packed rows, each in a row of its own, padded on the right."""
    starts = (columns["position_ids"].flatten() == 0).nonzero().flatten().tolist()[1:]
    columns = columns | {"attention_mask": torch.ones_like(columns["input_ids"])}
    return {
        name: torch.nn.utils.rnn.pad_sequence(list(columns[name].flatten().tensor_split(starts)), True, padding)
        for name, padding in (("input_ids", 0), ("attention_mask", 0), ("labels", IGNORED))
    }


LAYOUTS = {"even": even, "padded": padded, "packed": packed}
