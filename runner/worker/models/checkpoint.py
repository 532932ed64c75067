"""Saves a model for its cells to load."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from ..errors import UnusableError, unusable_if_it_fails
from . import configs


def save(model: Any, folder: Path) -> None:
    """With no settings for generation, which could turn greedy decoding off."""
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)


def require_loadable(model: Any, auto_class: Any, folder: Path) -> None:
    """A weight that is not loaded would be random, and so differ between a cell and its reference."""
    with unusable_if_it_fails("transformers cannot load what it saved"):
        loaded = auto_class.from_pretrained(folder, config=configs.load(folder), attn_implementation="eager")
        weights = loaded.state_dict()
    for name, parameter in model.named_parameters():
        if name not in weights or not torch.equal(weights[name], parameter):
            raise UnusableError(f"transformers does not load {name} back as it saved it, even in plain PyTorch.")
