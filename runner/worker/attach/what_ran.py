"""Describes what a user's job really ran, which need not be what its command asked for."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any

import torch

from ..state.reader import StateReader

_LIBRARIES = ("torch", "deepspeed", "transformers", "accelerate", "peft", "trl")
_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}


def describe(state: StateReader, parallel: dict[str, Any], dtypes: Collection[Any], world_size: int) -> dict[str, Any]:
    """`dtypes` are those that the layers computed in. The precision is the narrowest of them and of the weights'."""
    used = {*dtypes, *(parameter.dtype for _, parameter in state.parameters() if parameter.requires_grad)}
    loaded = {name: sys.modules[name] for name in _LIBRARIES if name in sys.modules}
    return parallel | {
        "world_size": world_size,
        "precision": next((name for dtype, name in _PRECISIONS.items() if dtype in used), "unknown"),
        "optimizer": type(state.optimizer).__name__,
        "libraries": {name: str(getattr(module, "__version__", "unknown")) for name, module in loaded.items()},
    }
