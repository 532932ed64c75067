"""Reads DeepSpeed's config as the engine holds it, and Trainer's arguments, with every default filled in."""

from __future__ import annotations

import enum
import json
import re
from collections.abc import Iterator
from typing import Any

from ...protocol.redaction import SECRET_NAME

_MAX_DEPTH = 4
_ONE_CHOICE = re.compile(r"[a-z][a-z0-9_]{0,39}")  # such as adamw_torch
_DIFFERS_BY_RUN = re.compile(r"_(dir|name|id|path|rank)$")


def as_json(engine: Any) -> str:
    """One flat mapping from dotted key to value. A large run holds the text in far less memory than the mapping."""
    return json.dumps(dict(_flatten(engine._config, ())), sort_keys=True)


def of_trainer(arguments: Any) -> str:
    """The numbers, switches and choices among `TrainingArguments`, as JSON. Other text may be private."""
    settings = {}
    for name in getattr(arguments, "__dataclass_fields__", ()):
        value = vars(arguments).get(name)
        if isinstance(value, enum.Enum):
            value = value.value
        is_a_choice = isinstance(value, str) and _ONE_CHOICE.fullmatch(value) and not SECRET_NAME.search(name)
        is_a_setting = not name.startswith("_") and not _DIFFERS_BY_RUN.search(name)
        if is_a_setting and (is_a_choice or isinstance(value, (int, float))):
            settings[name] = value
    return json.dumps(settings)


def _flatten(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    fields = _fields_of(value)
    if not fields or len(path) == _MAX_DEPTH:
        text = str(value.value if isinstance(value, enum.Enum) else value)
        yield ".".join(path), re.sub(r" at 0x[0-9a-f]+", "", text)[:200]
        return
    for name, item in fields.items():
        if not str(name).startswith("_") and not SECRET_NAME.search(str(name)):
            yield from _flatten(item, (*path, str(name)))


def _fields_of(value: Any) -> dict[Any, Any]:
    """Those of a dict, or of one of DeepSpeed's config objects. Any other value has none."""
    if isinstance(value, dict):
        return value
    if type(value).__module__.startswith("deepspeed") and not isinstance(value, enum.Enum):
        return getattr(value, "__dict__", {})
    return {}
