"""Giving a whole row a class, several classes or a score."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ..inputs import layouts
from ..inputs.layouts import Columns, TokenSequence
from .base import Forward, Objective, cross_entropy
from .seq2seq import set_decoder_tokens


class SequenceClassification(Objective):
    """A row's class follows from its first token. A row ends with the end token, where encoder-decoders pool."""

    auto_classes = ("AutoModelForSequenceClassification",)
    peft_task_type = "SEQ_CLS"

    @classmethod
    def configure(cls, config: Any) -> None:
        """A decoder pools at the last token that is no padding, and refuses a batch if it has no such token."""
        for section in (config, config.get_text_config()):
            if getattr(section, "pad_token_id", None) is None:
                section.pad_token_id = 0
        if getattr(config, "is_encoder_decoder", False):
            set_decoder_tokens(config)

    def lay_out(self, layout: str, documents: Iterator[TokenSequence], rows: int, length: int) -> Columns:
        row_format = self.row_format
        columns = layouts.LAYOUTS[layout](documents, rows, length)
        tokens = columns["input_ids"]
        for row in range(rows):
            end = layouts.row_length(columns, row)
            tokens[row, end:] = row_format.pad_token
            if row_format.end_token is not None:
                tokens[row, end - 1] = row_format.end_token
        first = tokens[:, 0]
        if row_format.classes > 1 and row_format.problem_type in (None, "single_label_classification"):
            return columns | {"labels": first % row_format.classes}
        return columns | {"labels": ((first[:, None] + torch.arange(row_format.classes)) % 2).float()}

    def count_labels(self, labels: Any) -> int:
        return len(labels)

    def reference_loss(self, forward: Forward, inputs: Columns, dtype: Any) -> Any:
        inputs = dict(inputs)
        labels = inputs.pop("labels")
        logits = forward(**inputs).logits.to(dtype)
        if not labels.is_floating_point():
            return cross_entropy(logits, labels, dtype)
        if self.row_format.problem_type == "multi_label_classification":
            return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.to(dtype))
        return torch.nn.functional.mse_loss(logits, labels.to(dtype))


OBJECTIVE = SequenceClassification
