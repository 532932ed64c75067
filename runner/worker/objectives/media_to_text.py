"""What the objectives share whose models write text about an image or a sound."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ..inputs import layouts
from ..inputs.layouts import Columns, TokenSequence
from ..inputs.row_format import Media, RowFormat
from .base import Forward, Objective, cross_entropy
from .seq2seq import set_decoder_tokens


class MediaToText(Objective):
    """The media go to an encoder whose output a decoder attends to, or take the place of the row's first tokens."""

    @classmethod
    def configure(cls, config: Any) -> None:
        if getattr(config, "is_encoder_decoder", False):
            set_decoder_tokens(config)

    @classmethod
    def formats_with(cls, model: Any, media: Media, tokens: dict[str, Any]) -> Iterator[RowFormat]:
        """The formats of rows that have those media. `tokens` has the fields for the placeholder and its ends."""
        arguments = inspect.signature(model.forward).parameters
        has_decoder = getattr(model.config, "is_encoder_decoder", False)
        encodes_text = tokens["placeholder"] is not None or "bbox" in arguments
        has_input_ids = "input_ids" in arguments and (encodes_text or not has_decoder)
        row_format = replace(
            RowFormat.of(model.config), media=media, has_input_ids=has_input_ids, has_decoder=has_decoder
        )
        if has_input_ids:
            row_format = replace(row_format, **tokens)
        yield row_format
        if has_decoder:
            yield replace(row_format, has_decoder_inputs=True)

    def lay_out(self, layout: str, documents: Iterator[TokenSequence], rows: int, length: int) -> Columns:
        row_format = self.row_format
        text = layouts.LAYOUTS[layout](documents, rows, length)
        text.setdefault("attention_mask", torch.ones_like(text["input_ids"]))
        columns = row_format.with_prefix(text) if row_format.has_input_ids else {}
        if row_format.has_decoder:
            labels = layouts.LAYOUTS[layout]((TokenSequence(whole.tokens) for whole in documents), rows, length)
            columns |= row_format.decoder_columns(labels["labels"])
        return columns | row_format.media_columns(text["input_ids"])

    def reference_loss(self, forward: Forward, inputs: Columns, dtype: Any) -> Any:
        """Some models put the media's own positions before the text's, so the logits are counted from the end."""
        labels = inputs["labels"]
        if self.row_format.has_decoder:
            return cross_entropy(forward(**inputs).logits, labels, dtype)
        logits = forward(**{name: column for name, column in inputs.items() if name != "labels"}).logits
        return cross_entropy(logits[:, -labels.shape[1] : -1], labels[:, 1:], dtype)
