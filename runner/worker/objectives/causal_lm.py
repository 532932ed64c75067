"""Predicting the next token."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

import torch

from ..compat import transformers_api
from ..inputs import layouts
from ..inputs.layouts import Columns, TokenSequence
from .base import Forward, Objective, cross_entropy


class CausalLM(Objective):
    """A decoder-only language model, whose labels are its inputs. It shifts them by one itself."""

    auto_classes = ("AutoModelForCausalLM",)
    peft_task_type = "CAUSAL_LM"
    layouts: ClassVar[tuple[str, ...]] = ("even", "padded", "packed")
    generates: ClassVar[bool] = True

    @classmethod
    def configure(cls, config: Any) -> None:
        """An encoder such as BERT would otherwise attend to the very tokens that it predicts."""
        if hasattr(config, "is_decoder") and transformers_api.is_an_encoder(config):
            config.is_decoder = True

    def lay_out(self, layout: str, documents: Iterator[TokenSequence], rows: int, length: int) -> Columns:
        return layouts.LAYOUTS[layout](documents, rows, length)

    def count_labels(self, labels: Any) -> int:
        return super().count_labels(labels[:, 1:])

    def reference_loss(self, forward: Forward, inputs: Columns, dtype: Any) -> Any:
        """Packed documents get a row each, so that a fault in keeping them apart is not shared either."""
        inputs = layouts.unpacked(inputs) if "position_ids" in inputs else dict(inputs)
        labels = inputs.pop("labels")
        logits = forward(**inputs).logits
        if virtual_tokens := logits.shape[1] - labels.shape[1]:  # those of prompt tuning, which come first
            labels = torch.nn.functional.pad(labels, (virtual_tokens, 0), value=layouts.IGNORED)
        return cross_entropy(logits[:, :-1], labels[:, 1:], dtype)


OBJECTIVE = CausalLM
