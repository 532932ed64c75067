"""Turns the keys of a config.json into transformers' config, or says why this stack cannot."""

from __future__ import annotations

import difflib
import json
from typing import Any

import transformers

from ..compat import transformers_api
from ..errors import UnusableError, unusable_if_it_fails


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


def _read_section(section: dict[str, Any]) -> Any:
    """A setting that names a kernel could make transformers fetch code. JSON has no infinity, so that is wrapped."""
    if section.keys() == {"__float__"}:
        return float(section["__float__"])
    return {key: value for key, value in section.items() if "_implementation" not in key}
