"""Gives a library the values that its settings had on the baseline, to see whether a finding then goes.

They are set inside the library, since a user's script may keep its config anywhere.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

from .attach.wrapping import replaces


def give_to_deepspeed(settings: Mapping[str, Any]) -> None:
    """Lays each `ds.KEY` over every config that DeepSpeed reads from now on."""
    values = _with_prefix("ds.", settings)
    if not values:
        return
    from deepspeed.runtime.config import DeepSpeedConfig

    @replaces(DeepSpeedConfig, "_initialize_params")
    def initialize_params(original: Callable[..., Any], config: Any, given: dict[str, Any]) -> None:
        changed = copy.deepcopy(given)
        for dotted, value in values.items():
            *sections, key = dotted.split(".")
            section = changed
            for name in sections:
                section = section.setdefault(name, {})
            section[key] = value
        config._param_dict = changed
        original(config, changed)


def give_to_trainer(settings: Mapping[str, Any]) -> None:
    """Sets each `trainer.KEY` in all `TrainingArguments` that are made from now on, TRL's included."""
    values = _with_prefix("trainer.", settings)
    if not values:
        return
    from transformers import TrainingArguments

    @replaces(TrainingArguments, "__post_init__")
    def post_init(original: Callable[..., Any], arguments: Any) -> None:
        for key, value in values.items():
            setattr(arguments, key, value)
        original(arguments)


def _with_prefix(prefix: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in settings.items() if name.startswith(prefix)}
