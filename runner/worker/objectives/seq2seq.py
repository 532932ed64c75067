"""Writing one text from another."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..inputs import layouts
from ..inputs.layouts import Columns, TokenSequence
from ..inputs.row_format import RowFormat
from .base import Forward, Objective, cross_entropy


class Seq2Seq(Objective):
    """An encoder-decoder. Its labels are half as long as its input, so that a mix-up of the two lengths shows."""

    auto_classes = ("AutoModelForSeq2SeqLM",)
    peft_task_type = "SEQ_2_SEQ_LM"

    @classmethod
    def suits(cls, config: Any) -> bool:
        """transformers also lists decoder-only speech models under this class."""
        return getattr(config, "is_encoder_decoder", False) and super().suits(config)

    @classmethod
    def configure(cls, config: Any) -> None:
        set_decoder_tokens(config)

    @classmethod
    def row_formats(cls, model: Any) -> Iterator[RowFormat]:
        """Most models make their decoder's input from the labels."""
        row_format = RowFormat.of(model.config)
        yield row_format
        yield replace(row_format, has_decoder_inputs=True)

    def lay_out(self, layout: str, documents: Iterator[TokenSequence], rows: int, length: int) -> Columns:
        for_sources, for_targets = itertools.tee(documents)
        sources = (TokenSequence(text.tokens[: max(text.prompt, 2)]) for text in for_sources)
        targets = (TokenSequence(text.tokens[min(text.prompt, len(text.tokens) - 2) :]) for text in for_targets)
        columns = layouts.LAYOUTS[layout](sources, rows, length)
        labels = layouts.LAYOUTS[layout](targets, rows, max(2, length // 2))["labels"]
        return columns | self.row_format.decoder_columns(labels)

    def reference_loss(self, forward: Forward, inputs: Columns, dtype: Any) -> Any:
        """The model gets the labels, to make its decoder's input from. The loss that it returns is not used."""
        return cross_entropy(forward(**inputs).logits, inputs["labels"], dtype)


def set_decoder_tokens(config: Any) -> None:
    """Sets the tokens that a decoder's input is made with. A type's default config may leave them to a checkpoint."""
    for key, unused_byte in (("pad_token_id", 0), ("decoder_start_token_id", 2)):
        if getattr(config, key, None) is None:
            setattr(config, key, unused_byte)


OBJECTIVE = Seq2Seq
