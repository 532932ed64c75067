"""Filling in hidden tokens."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any

import torch

from ..inputs import layouts
from ..inputs.layouts import Columns, TokenSequence
from .base import Forward, Objective, cross_entropy

_HIDDEN_SHARE = 0.15


class MaskedLM(Objective):
    """An encoder, whose labels are the tokens that a mask token has replaced."""

    auto_classes = ("AutoModelForMaskedLM",)

    def lay_out(self, layout: str, documents: Iterator[TokenSequence], rows: int, length: int) -> Columns:
        columns = layouts.LAYOUTS[layout](documents, rows, length)
        tokens = columns["input_ids"]
        labels = torch.full_like(tokens, layouts.IGNORED)
        for row in range(rows):
            draw = random.Random(row)
            places = sorted(range(layouts.row_length(columns, row)), key=lambda _: draw.random())
            hidden = places[: max(1, round(_HIDDEN_SHARE * len(places)))]
            labels[row, hidden] = tokens[row, hidden]
            tokens[row, hidden] = self.row_format.mask_token
        return columns | {"labels": labels}

    def reference_loss(self, forward: Forward, inputs: Columns, dtype: Any) -> Any:
        """BART makes its decoder's input from the labels, so the model gets them. Its own loss is not used."""
        return cross_entropy(forward(**inputs).logits, inputs["labels"], dtype)


OBJECTIVE = MaskedLM
