"""Reads a model's config.json, without transformers."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.config.document import MAX_DEPTH, read_within_limit
from runner.errors import UsageError

_ENDINGS_OF_A_DECODER = ("ForCausalLM", "LMHeadModel")


def read(path: Path) -> dict[str, Any]:
    """Returns the keys of that file, or of the config.json in that folder. Raises UsageError if it is no config."""
    file = path / "config.json" if path.is_dir() else path
    cure = "Name a model's config.json, or the folder that holds it."
    if not file.is_file():
        raise UsageError(f"{file} is not a file. {cure}")
    try:
        # Infinity is wrapped as transformers 5 wraps it, so that the plan can be stored as JSON.
        config = json.loads(read_within_limit(file), parse_constant=lambda name: {"__float__": name})
    except OSError as error:
        raise UsageError(f"{file} cannot be read ({error.strerror}). Check its permissions.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not valid JSON ({error}). {cure}") from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise UsageError(f"{file} has no model_type. {cure}")
    if _is_too_deep(config):
        raise UsageError(f"{file} nests deeper than the limit of {MAX_DEPTH}. {cure}")
    return config


def may_mix_rows(config: dict[str, Any]) -> bool:
    """Whether a row's loss may depend on the others in its micro-batch: through a router loss or batch norm."""
    has_router_loss = any(section.get("output_router_logits") for section in _sections(config))
    architectures = config.get("architectures") or []
    return has_router_loss or not all(str(name).endswith(_ENDINGS_OF_A_DECODER) for name in architectures)


def lacks_experts(config: dict[str, Any]) -> bool:
    """Whether it describes a dense model. False for one that leaves its sizes to transformers' defaults."""
    keys = [str(key) for section in _sections(config) for key in section]
    return "hidden_size" in keys and not any(re.search("expert|moe", key) for key in keys)


def _sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield config
    for value in config.values():
        if isinstance(value, dict):
            yield from _sections(value)


def _is_too_deep(value: Any, depth: int = 0) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth > MAX_DEPTH or any(_is_too_deep(item, depth + 1) for item in inner)
