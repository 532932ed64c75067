"""Builds a cell's version of the user's accelerate config, for a command that runs `accelerate launch`."""

from __future__ import annotations

from typing import Any

from runner.dsconfig import keys
from runner.dsconfig.reader import INLINE_SETTINGS, UserConfig
from runner.errors import UsageError
from runner.plan.axes import Axes


def for_cell(user_config: UserConfig | None, ds_config: dict[str, Any], point: Axes) -> dict[str, Any]:
    """Inline settings stay inline, since accelerate fills in other defaults for them than for a file."""
    if user_config is None or user_config.accelerate is None:
        raise UsageError("{{accelerate_config}} needs accelerate's YAML, with its DeepSpeed settings, as ds_config=.")
    content = dict(user_config.accelerate.content)
    inline = dict(content.get("deepspeed_config") or {})
    has_a_file = bool(inline.get("deepspeed_config_file"))
    if not has_a_file or "mixed_precision" in content:
        content["mixed_precision"] = "no" if point["precision"] == "fp32" else point["precision"]
    if has_a_file:
        return content

    if point["hpz"] != 1 or point["quantize"] != "none":
        raise UsageError(
            f"{user_config.accelerate.path} cannot set hpz or quantize inline. Move its settings to a DeepSpeed "
            "config, and name that in it as deepspeed_config_file."
        )
    inline.pop("deepspeed_config_file", None)
    for name, path in INLINE_SETTINGS.items():
        value = keys.get_explicit(ds_config, path)
        if value is not None:
            inline[name] = value
        elif inline.get(name) != "auto":
            inline.pop(name, None)
    return content | {"deepspeed_config": inline}
