"""Loops that compute the loss in another way. Each has the plain loop's gradients."""

from __future__ import annotations

from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutput

from .base import Loop, needed, next_token_loss, use_in_training, without_labels


class TwoForwards(Loop):
    """Two forward passes make one loss, as in contrastive and preference training."""

    def loss(self, wrapped: Any, inputs: dict[str, Any]) -> Any:
        return (wrapped(**inputs).loss + wrapped(**inputs).loss) / 2


class ModuleForward(Loop):
    """One term of the loss goes past the engine, to the model itself."""

    def loss(self, wrapped: Any, inputs: dict[str, Any]) -> Any:
        return (wrapped(**inputs).loss + wrapped.module(**inputs).loss) / 2


class NoGradForward(Loop):
    """The model also scores each batch without gradients, before and after the pass that it learns from."""

    def loss(self, wrapped: Any, inputs: dict[str, Any]) -> Any:
        with torch.no_grad():
            before = wrapped(**inputs).loss
        loss = wrapped(**inputs).loss
        with torch.no_grad():
            after = wrapped(**inputs).loss
        return loss + (after - before)  # which is zero


class OwnLoss(Loop):
    """The script computes the loss from the logits."""

    def loss(self, wrapped: Any, inputs: dict[str, Any]) -> Any:
        return next_token_loss(wrapped(**without_labels(inputs)).logits, inputs["labels"])


class OutsideWeight(Loop):
    """The model multiplies by the output layer's weight without calling that layer, as fused losses do."""

    def change_model(self, model: Any) -> None:
        def forward(labels: Any, **inputs: Any) -> Any:
            logits = torch.nn.functional.linear(model.model(**inputs).last_hidden_state, model.lm_head.weight)
            return CausalLMOutput(loss=next_token_loss(logits, labels), logits=logits)

        use_in_training(model, forward)

    def change_engine(self, engine: Any) -> None:
        import deepspeed

        if engine.zero_optimization_stage() == 3:
            deepspeed.zero.register_external_parameter(engine.module, engine.module.lm_head.weight)


class Compiled(Loop):
    """`engine.compile()`, with the backend that traces both passes and needs no C++ compiler."""

    def change_engine(self, engine: Any) -> None:
        if engine.config.get("compile", {}).get("deepcompile"):  # which takes no other backend than the default
            needed(engine, "compile")()
        else:
            needed(engine, "compile")(backend="aot_eager")
