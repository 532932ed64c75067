"""Predicting the next token, with a model that takes its labels already shifted."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ..inputs import layouts
from ..inputs.layouts import Columns, TokenSequence
from .base import Objective

# The decoders of encoder-decoders, whose callers shift the labels, and models that predict tokens in any order.
_MODEL_TYPES = (
    "bart",
    "bigbird_pegasus",
    "blenderbot",
    "blenderbot-small",
    "cpmant",
    "marian",
    "mbart",
    "mvp",
    "pegasus",
    "plbart",
    "prophetnet",
    "trocr",
    "whisper",
    "xlm",
    "xlnet",
)


class DecoderLM(Objective):
    """Each label stands in the place of the token before it."""

    auto_classes = ("AutoModelForCausalLM",)
    peft_task_type = "CAUSAL_LM"

    @classmethod
    def suits(cls, config: Any) -> bool:
        return config.model_type in _MODEL_TYPES and super().suits(config)

    def lay_out(self, layout: str, documents: Iterator[TokenSequence], rows: int, length: int) -> Columns:
        columns = layouts.LAYOUTS[layout](documents, rows, length)
        columns["labels"] = torch.nn.functional.pad(columns["labels"][:, 1:], (0, 1), value=layouts.IGNORED)
        return columns


OBJECTIVE = DecoderLM
