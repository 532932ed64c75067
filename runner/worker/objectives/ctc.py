"""Transcribing a sound with connectionist temporal classification, as wav2vec 2.0 does."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ..inputs import layouts, sounds
from ..inputs.layouts import Columns, TokenSequence
from ..inputs.row_format import RowFormat, token
from .base import Forward, Objective

_LABELS = 4  # in a row. A transcript must be well shorter than its sound's frames


class Ctc(Objective):
    """An encoder with a class for each frame. Its padding token is the blank."""

    auto_classes = ("AutoModelForCTC",)
    layouts = ("even",)

    @classmethod
    def configure(cls, config: Any) -> None:
        """With the default, a sum over the rows, the loss would depend on how a batch is split."""
        config.ctc_loss_reduction = "mean"

    @classmethod
    def row_formats(cls, model: Any) -> Iterator[RowFormat]:
        blank = token(model.config, "blank_token_id", "pad_token_id") or 0
        for media in sounds.possible_inputs(model):
            yield replace(RowFormat.of(model.config), pad_token=blank, media=media)

    def lay_out(self, layout: str, documents: Iterator[TokenSequence], rows: int, length: int) -> Columns:
        row_format = self.row_format
        tokens = layouts.even(documents, rows, _LABELS)["labels"] % row_format.vocabulary
        labels = tokens.masked_fill(tokens == row_format.pad_token, (row_format.pad_token + 1) % row_format.vocabulary)
        return {"labels": labels} | row_format.media_columns(tokens)

    def reference_loss(self, forward: Forward, inputs: Columns, dtype: Any) -> Any:
        inputs = dict(inputs)
        labels = inputs.pop("labels")
        by_frame = forward(**inputs).logits.to(dtype).log_softmax(-1).transpose(0, 1)
        frames, rows, _ = by_frame.shape
        return torch.nn.functional.ctc_loss(
            by_frame, labels, (frames,) * rows, (labels.shape[1],) * rows, blank=self.row_format.pad_token
        )


OBJECTIVE = Ctc
