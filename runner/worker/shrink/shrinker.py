"""Takes the steps of shrinking in order, and checks that no kind of layer was lost."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from typing import Any

import torch

from . import inputs, layers, rotary, settings, special_cases, widths
from .settings import Settings

_DEPTHS = (2, 3, 4, 6, 8, 12)  # tried in turn
_LAYER_NUMBER = re.compile(r"\d+")


def shrink(config: Any, build: Callable[[Any], Any], ranks: int, seq_len: int | None) -> Any:
    """A small config like this one.

    Args:
        config: The model's own.
        build: Makes the model of a config.
        ranks: Each size keeps the divisors that it shares with this number.
        seq_len: The tokens in a row. With None, the small model takes the very inputs that the original does.
    """
    narrow = settings.of(config)
    widths.narrow(narrow, ranks)
    rotary.fit_sections(narrow, config)
    if seq_len is not None:
        inputs.reduce(narrow, ranks, seq_len)

    wanted = _kinds_of_module(build, _to_config(narrow, config))
    for depth in _DEPTHS:
        shallow = copy.deepcopy(narrow)
        layers.reduce(shallow, depth)
        if wanted <= _kinds_of_module(build, _to_config(shallow, config)):
            return _to_config(shallow, config)
    return _to_config(narrow, config)


def _to_config(shrunk: Settings, original: Any) -> Any:
    shrunk = copy.deepcopy(shrunk)
    special_cases.apply(shrunk)
    return type(original).from_dict(shrunk)


def _kinds_of_module(build: Callable[[Any], Any], config: Any) -> set[tuple[Any, ...]]:
    """Two modules are of one kind if they differ only in their layer's number and their sizes."""
    with torch.device("meta"):
        model = build(config)
    kinds = set()
    for name, module in model.named_modules():
        switches = sorted(key for key, value in vars(module).items() if value is True)
        kinds.add((_LAYER_NUMBER.sub("", name), type(module).__name__, *switches))
    return kinds
