"""Turns the keys of a config.json into transformers' config, or says why this stack cannot."""

from __future__ import annotations

import difflib
import json
import re
from pathlib import Path
from typing import Any

import transformers

from ..compat import transformers_api
from ..errors import UnusableError, unusable_if_it_fails
from ..inputs.row_format import configs_within

# The value of such a key could make transformers fetch code from the hub, and run it.
_NAMES_A_KERNEL = re.compile(r"(attn|experts)_implementation")


def require_known_type(keys: dict[str, Any]) -> None:
    """Raises `UnusableError` unless transformers has the config's `model_type`."""
    model_type = str(keys.get("model_type"))
    if model_type in transformers_api.model_types():
        return
    problem = f"transformers {transformers.__version__} has no model type {model_type}"
    if keys.get("auto_map"):
        raise UnusableError(
            f"{problem}, and the model brings its own code. If you trust it, add trust_remote_code=true."
        )
    similar = difflib.get_close_matches(model_type.lower(), transformers_api.model_types(), n=1, cutoff=0.8)
    hint = f"Did you mean {similar[0]}?" if similar else "Pin a release that has it. A name on the hub is ORG/MODEL."
    raise UnusableError(f"{problem}. {hint}")


def from_keys(keys: dict[str, Any]) -> Any:
    """Raises `UnusableError` if transformers refuses them."""
    require_known_type(keys)
    with unusable_if_it_fails("transformers refuses its config"):
        return transformers.AutoConfig.for_model(**json.loads(json.dumps(keys), object_hook=_read_section))


def load(folder: Path | str) -> Any:
    """The config of a checkpoint, without any kernel that it names."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for section in configs_within(config):
        for key in filter(_NAMES_A_KERNEL.search, vars(section)):
            setattr(section, key, None)
    return config


def turn_off_cache(config: Any) -> None:
    """In the config and in those of its sub-models. Training has no use for a cache of keys and values."""
    for section in configs_within(config):
        if hasattr(section, "use_cache"):
            section.use_cache = False


def _read_section(section: dict[str, Any]) -> Any:
    """JSON has no infinity, so that is wrapped."""
    if section.keys() == {"__float__"}:
        return float(section["__float__"])
    return {key: value for key, value in section.items() if not _NAMES_A_KERNEL.search(key)}
