"""Loops that use DeepSpeed's ways of computing a layer in pieces, to save memory."""

from __future__ import annotations

import functools
from importlib import import_module
from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutput

from .base import Loop, NotInThisReleaseError, gathered, needed, use_in_training

_TILES = 3  # which divides few lengths, so the last tile is shorter
_IGNORED = -100


def _from_ulysses(name: str) -> Any:
    try:
        return needed(import_module("deepspeed.runtime.sequence_parallel.ulysses_sp"), name)
    except ImportError as error:
        raise NotInThisReleaseError(f"this release has no {name}") from error


class TiledMlp(Loop):
    """The MLPs take a few tokens at a time, in turn through `TiledMLP` and `sequence_tiled_compute`."""

    def change_model(self, model: Any) -> None:
        for index, layer in enumerate(model.model.layers):
            in_tiles = _through_tiled_compute if index % 2 else _through_tiled_mlp
            layer.mlp.forward = functools.partial(in_tiles, layer.mlp)


def _through_tiled_mlp(mlp: Any, hidden: Any) -> Any:
    return _from_ulysses("TiledMLP").apply(type(mlp).forward, mlp, hidden, _TILES, list(mlp.parameters()))


def _through_tiled_compute(mlp: Any, hidden: Any) -> Any:
    return _from_ulysses("sequence_tiled_compute")(
        lambda x: type(mlp).forward(mlp, x),
        hidden.shape[1],
        _TILES,
        kwargs_to_shard={"x": hidden},
        kwargs_to_pass={},
        grad_requiring_tensor_key="x",
        compute_params=list(mlp.parameters()),
        output_reduction=None,
    )


class TiledLoss(Loop):
    """`TiledFusedLogitsLoss` computes the loss without ever holding all the logits."""

    def change_model(self, model: Any) -> None:
        tiled_loss = _from_ulysses("TiledFusedLogitsLoss")

        def loss_of_a_tile(owner: Any, hidden: Any, labels: Any, *_: Any) -> Any:
            logits = owner.lm_head(hidden).float()
            return torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum")

        def forward(labels: Any, **inputs: Any) -> Any:
            hidden = model.model(**inputs).last_hidden_state
            shifted = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=_IGNORED)
            total = tiled_loss.apply(
                loss_of_a_tile, model, hidden, shifted, None, _TILES, [model.lm_head.weight], "sum"
            )
            return CausalLMOutput(loss=total / (shifted != _IGNORED).sum())

        use_in_training(model, forward)


class TiledLinear(Loop):
    """The first MLP's largest weight is cut into tiles, each a parameter of its own."""

    def change_model(self, model: Any) -> None:
        import deepspeed

        mlp = model.model.layers[0].mlp
        whole = mlp.up_proj
        mlp.up_proj = deepspeed.zero.TiledLinear(
            whole.in_features, whole.out_features, whole.bias is not None, in_splits=2, out_splits=_TILES
        ).to(model.dtype)
        with gathered(list(whole.parameters())):
            mlp.up_proj.copy_params_from(whole)
