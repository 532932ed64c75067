"""A decoder like Llama as the sequence of layers that DeepSpeed's pipeline takes."""

from __future__ import annotations

from typing import Any

import torch
from deepspeed.pipe import PipelineModule, TiedLayerSpec

from .base import next_token_loss


def as_a_pipeline(model: Any, stages: int, checkpoints: bool) -> Any:
    """A module that holds the layers of this rank's stage. With `checkpoints` it recomputes their activations."""
    decoder = model.model
    first, last = decoder.embed_tokens, model.lm_head
    if first.weight is last.weight:
        first = TiedLayerSpec("embedding", _Built, decoder.embed_tokens)
        last = TiedLayerSpec("embedding", _Built, decoder.embed_tokens, forward_fn=_Built.logits)
    return PipelineModule(
        [first, *(_Block(layer, decoder.rotary_emb) for layer in decoder.layers), decoder.norm, last],
        num_stages=stages,
        loss_fn=next_token_loss,
        activation_checkpoint_interval=int(checkpoints),
        checkpointable_layers=[_Block.__name__],
    )


class _Block(torch.nn.Module):  # type: ignore[misc]
    """A decoder layer that takes and returns one tensor. With no mask, its attention is causal."""

    def __init__(self, layer: Any, rotary: Any) -> None:
        super().__init__()
        self.layer = layer
        self.rotary = rotary

    def forward(self, hidden: Any) -> Any:
        positions = torch.arange(hidden.shape[1], device=hidden.device)[None]
        output = self.layer(hidden, attention_mask=None, position_embeddings=self.rotary(hidden, positions))
        return output[0] if isinstance(output, tuple) else output


class _Built(torch.nn.Module):  # type: ignore[misc]
    """An embedding that is already loaded, for a spec that builds its layer."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight = layer.weight

    def forward(self, tokens: Any) -> Any:
        return torch.nn.functional.embedding(tokens, self.weight)

    def logits(self, hidden: Any) -> Any:
        return torch.nn.functional.linear(hidden, self.weight)
