"""Giving each token a class."""

from __future__ import annotations

from collections.abc import Iterator

from ..inputs import layouts
from ..inputs.layouts import Columns, TokenSequence
from .base import Objective


class TokenClassification(Objective):
    """A token's class follows from it and the token before it, so that attention has something to learn."""

    auto_classes = ("AutoModelForTokenClassification",)
    peft_task_type = "TOKEN_CLS"

    def lay_out(self, layout: str, documents: Iterator[TokenSequence], rows: int, length: int) -> Columns:
        columns = layouts.LAYOUTS[layout](documents, rows, length)
        tokens = columns["input_ids"]
        classes = (tokens + tokens.roll(1, dims=1)) % self.row_format.classes
        return columns | {"labels": classes.masked_fill(columns["labels"] == layouts.IGNORED, layouts.IGNORED)}


OBJECTIVE = TokenClassification
