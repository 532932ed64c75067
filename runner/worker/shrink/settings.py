"""A config as nested dictionaries, which the other modules here edit in place."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

Settings = dict[str, Any]  # of a model, or of one of its sub-models

# They describe the stored weights, which a shrunk model does not have.
_OF_THE_CHECKPOINT = ("architectures", "auto_map", "dtype", "torch_dtype", "quantization_config", "_name_or_path")
_NO_SETTINGS = ("id2label", "label2id", "task_specific_params")


def of(config: Any) -> Settings:
    """A config's settings, without those that describe its checkpoint."""
    settings: Settings = config.to_dict()
    for section in sections(settings):
        for key in _OF_THE_CHECKPOINT:
            section.pop(key, None)
    return settings


def sections(settings: Settings) -> Iterator[Settings]:
    """The settings themselves, and then every dictionary within them."""
    yield settings
    for key, value in list(settings.items()):
        if isinstance(value, dict) and key not in _NO_SETTINGS:
            yield from sections(value)


def is_count(value: Any) -> bool:
    """Whether it is a whole number above zero, and no boolean."""
    return type(value) is int and value > 0


def counts(section: Settings, pattern: re.Pattern[str]) -> dict[str, int]:
    """The section's counts whose keys match."""
    return {key: value for key, value in section.items() if is_count(value) and pattern.search(str(key))}


def first_count(section: Settings, *keys: str) -> int:
    """The value of the first of these keys that holds a count, or 0."""
    return next((section[key] for key in keys if is_count(section.get(key))), 0)


def limit(section: Settings, pattern: re.Pattern[str], most: int) -> None:
    """Lowers each count whose key matches to `most`."""
    for key, value in counts(section, pattern).items():
        section[key] = min(value, most)
