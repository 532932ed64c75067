"""The facts of a checkpoint that follow from its config."""

from __future__ import annotations

import copy
from dataclasses import asdict
from typing import Any

import torch

from ..objectives.base import Objective


def of_model(model: Any) -> dict[str, Any]:
    """The model may be on the meta device."""
    return {
        "architecture": type(model).__name__,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "shape": _shape(model),
        "has_experts": any(name.endswith("experts") for name, _ in model.named_modules()),
    }


def of_training(model: Any, config: Any, task: str, objective: Objective) -> dict[str, Any]:
    """`config` is the one that the user named, of which the model may use only a part."""
    auto_class = objective.auto_class(config.model_type)
    return {
        "task": task,
        "objective": objective.name(),
        "auto_class": auto_class.__name__,
        "row_format": asdict(objective.row_format),
        "has_sdpa": _has_sdpa(auto_class, model.config),
        "left_out": _parts_left_out(config, model),
    }


def _has_sdpa(auto_class: Any, config: Any) -> bool:
    try:
        with torch.device("meta"):
            auto_class.from_config(copy.deepcopy(config), attn_implementation="sdpa")
    except (ValueError, KeyError):  # the second, where a model keeps a class for each kind of attention
        return False
    return True


def _parts_left_out(config: Any, model: Any) -> list[str]:
    """The parts that were not built. For some models with several, the auto class builds only the one for text."""
    parts = [name for name, value in vars(config).items() if hasattr(value, "model_type") and name != "text_config"]
    return [name.removesuffix("_config") for name in parts if type(model.config) is not type(config)]


def _shape(model: Any) -> dict[str, int]:
    """The sizes that a count of FLOPs needs. Empty unless the model is one dense stack of attention layers."""
    settings = model.config.to_dict()
    named = dict(model.named_parameters(remove_duplicate=False))
    aliases = model.config.attribute_map
    layers, heads, width = (
        settings.get(aliases.get(key, key)) for key in ("num_hidden_layers", "num_attention_heads", "hidden_size")
    )
    is_dense = all(isinstance(size, int) for size in (layers, heads, width)) and "expert" not in " ".join(named)
    if not is_dense or settings.get("is_encoder_decoder") or model.main_input_name != "input_ids":
        return {}
    embedding_size = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Embedding))
    return {
        "multiplied": sum(parameter.numel() for parameter in named.values()) - embedding_size,
        "layers": layers,
        "attention_width": heads * (settings.get("head_dim") or width // heads),
    }
