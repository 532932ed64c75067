"""A rotary embedding over time, height and width splits each head into three parts, which must add up to it."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..inputs.row_format import configs_within
from .settings import Settings, sections
from .widths import head_size

_PARTS = "mrope_section"


def fit_sections(narrow: Settings, original: Any) -> None:
    """Edits settings whose heads have been narrowed."""
    has_a_default = any(map(_code_has_a_default, configs_within(original)))
    for section in sections(narrow):
        rope = section.get("rope_parameters") or section.get("rope_scaling")
        if not isinstance(rope, dict) or "vocab_size" not in section:
            continue
        by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
        for parameters in by_layer_type or [rope]:
            if _PARTS in parameters or has_a_default:
                pairs = int(head_size(section) * parameters.get("partial_rotary_factor", 1)) // 2
                third = pairs // 3
                # ERNIE interleaves its first two parts, and the others take them in any order.
                parameters[_PARTS] = [third, third, pairs - 2 * third]
                if _PARTS in section:
                    section[_PARTS] = parameters[_PARTS]


def _code_has_a_default(config: Any) -> bool:
    """A config that has no such setting gets sizes that are written in the model's code, and suit only whole heads."""
    module = find_spec(type(config).__module__.replace(".configuration_", ".modeling_", 1))
    return bool(module and module.origin and _PARTS.encode() in Path(module.origin).read_bytes())
