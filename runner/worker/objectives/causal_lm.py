"""Predicting the next token."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from ..errors import UnusableError
from ..inputs import layouts
from ..inputs.layouts import Columns, TokenSequence
from .base import Objective


class CausalLM(Objective):
    """A decoder-only language model, whose labels are its inputs shifted by one."""

    description = "causal language model"
    peft_task_type = "CAUSAL_LM"

    @property
    def auto_class(self) -> Any:
        return transformers.AutoModelForCausalLM

    def import_model_code(self, config: Any) -> None:
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]

    def check_config(self, config: Any) -> None:
        """transformers also builds a causal LM from an encoder, and from the decoder of an encoder-decoder."""
        has_masked_lm = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        is_encoder = has_masked_lm and not getattr(config, "is_decoder", False)
        if is_encoder or getattr(config, "is_encoder_decoder", False):
            raise UnusableError(
                f"a {config.model_type} model with this config is no causal language model, and the built-in cells "
                "train no other kind. Qualify it with your own script, as command=."
            )

    def lay_out(self, layout: str, documents: Iterator[TokenSequence], rows: int, length: int) -> Columns:
        return layouts.LAYOUTS[layout](documents, rows, length)

    def count_labels(self, labels: Any) -> int:
        return int((labels[:, 1:] != layouts.IGNORED).sum())

    def reference_loss(self, forward: Callable[..., Any], inputs: Columns, dtype: Any) -> Any:
        """Packed documents get a row each, so that a fault in keeping them apart is not shared either."""
        inputs = layouts.unpacked(inputs) if "position_ids" in inputs else dict(inputs)
        labels = inputs.pop("labels")
        logits = forward(**inputs).logits
        predicted = logits[:, :-1].flatten(0, 1).to(dtype)
        expected = labels[:, 1:].flatten()
        return torch.nn.functional.cross_entropy(predicted, expected, ignore_index=layouts.IGNORED)


OBJECTIVE = CausalLM()
