"""Picks the reader for a model that is trained without DeepSpeed."""

from __future__ import annotations

from typing import Any

from ...protocol.task_specs import TrainingSpec
from ..state.fsdp_reader import FsdpReader
from ..state.reader import StateReader
from ..state.split_reader import SplitReader
from . import recipe


def reader(model: Any, wrapped: Any, optimizer: Any, spec: TrainingSpec, device: str) -> StateReader:
    """`wrapped` is the model with what distributes it, and `optimizer` is torch's own."""
    if spec.parallel == "fsdp":
        return FsdpReader(wrapped, optimizer, device)
    state = StateReader(model, optimizer)
    return (
        state
        if spec.parallel == "ddp"
        else SplitReader(state, recipe.whole_shapes(spec) if spec.parallel == "tp" else {})
    )
