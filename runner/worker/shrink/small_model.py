"""Builds a small model with random weights."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch

from ..errors import UnusableError, one_line, unusable_if_it_fails
from ..models import configs, randomness
from ..objectives.base import Objective
from .shrinker import shrink

_SPREAD = 0.02
_NEARLY_ZERO = 1e-4
_MOST_PARAMETERS = 200e6  # a shrunk model has far fewer, unless one of its sizes has a name that no rule knows


def config_like(config: Any, objective: type[Objective], ranks: int, seq_len: int | None) -> Any:
    """The small config of a model. `shrink` explains the arguments. Raises `UnusableError` if there can be none."""
    from_config = functools.partial(objective.auto_class(config.model_type).from_config, attn_implementation="eager")
    try:
        small = shrink(config, from_config, ranks, seq_len)
        with torch.device("meta"):
            model = from_config(copy.deepcopy(small))
    except Exception as error:
        if isinstance(error, ImportError):
            raise UnusableError(f"it needs a package that the stack lacks ({one_line(error)}). Pin that.") from error
        cure = "If it is a type's default config, name that of a checkpoint."
        with unusable_if_it_fails("transformers cannot build it, even at its full size", cure), torch.device("meta"):
            from_config(config)
        raise UnusableError(
            f"the runner's rules for shrinking give it sizes that do not fit together ({one_line(error)}). Write a "
            "small config for it in a model file."
        ) from error
    _require_small(model)
    randomness.turn_off_in_config(small)
    configs.turn_off_cache(small)
    return small


def build(small: Any, objective: type[Objective]) -> Any:
    """The model of a small config, ready to train."""
    with unusable_if_it_fails("transformers cannot initialise it once it is shrunk"):
        model = objective.auto_class(small.model_type).from_config(small, attn_implementation="eager").float()
    randomness.turn_off_in_model(model)
    replace_zero_weights(model)
    return model.train()


def replace_zero_weights(model: Any) -> None:
    """A gate or a projection that starts at zero would keep a whole sub-model from getting a gradient."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.numel() and parameter.abs().max() < _NEARLY_ZERO:
                parameter.normal_(std=_SPREAD)


def _require_small(model: Any) -> None:
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    if sum(sizes.values()) > _MOST_PARAMETERS:
        largest = max(sizes, key=sizes.__getitem__)
        raise UnusableError(
            f"it still has {sum(sizes.values()):,} parameters once it is shrunk, {sizes[largest]:,} of them in "
            f"{largest}. Name a config in which that is smaller."
        )
