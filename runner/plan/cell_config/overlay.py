"""Builds a cell's DeepSpeed config by changing a copy of the user's."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

from runner.config.settings import Recipe
from runner.dsconfig import keys
from runner.dsconfig.reader import UserConfig
from runner.plan.axes import Axes
from runner.plan.cell_config import builtin, user_axes
from runner.plan.cell_config.builtin import Sizes
from runner.protocol import auto_sizes

# By axis, the section of the user's config that the value `own` stands for.
SECTIONS = {"optimizer": "optimizer", "schedule": "scheduler"}
BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def with_axes(
    user_config: UserConfig, point: Axes, named_axes: Collection[str], builtin_config: dict[str, Any]
) -> dict[str, Any]:
    """Copies the user's config, and changes it to match the point's axes.

    `builtin_config` is what the cell would have without the user's file. Only what an axis changes is taken from it.
    """
    config = copy.deepcopy(user_config.content)
    changed_axes = {name for name, value in user_axes.from_config(user_config).items() if point[name] != value}
    _set_zero_keys(config["zero_optimization"], builtin_config["zero_optimization"], point, named_axes, changed_axes)
    if "precision" in named_axes or "precision" in changed_axes or user_config.precision != "fp32":
        _set_precision(config, str(point["precision"]))
    if "grad_accum" in named_axes:
        config["gradient_accumulation_steps"] = point["grad_accum"]
    for axis, section in (SECTIONS | {"parallel": "tensor_parallel"}).items():
        if axis in changed_axes:
            config.pop(section, None)
    if "tensor_parallel" in builtin_config:
        config["tensor_parallel"] = config.get("tensor_parallel", {}) | builtin_config["tensor_parallel"]
    if "sequence_parallel_size" in builtin_config:
        config["sequence_parallel_size"] = builtin_config["sequence_parallel_size"]
    if "expert_parallel" in builtin_config:
        config["expert_parallel"] = config.get("expert_parallel", {}) | builtin_config["expert_parallel"]
    if point["clipping"] == "inactive":
        config["gradient_clipping"] = builtin_config["gradient_clipping"]
    if point["optimizer"] != "own" and point["scenario"] != "command":
        config |= {key: builtin_config[key] for key in builtin.CLIENT_OPTIMIZER_KEYS if key in builtin_config}
    return config


def _set_zero_keys(
    zero: dict[str, Any], builtin_zero: dict[str, Any], point: Axes, named_axes: Collection[str], changed_axes: set[str]
) -> None:
    zero["stage"] = point["zero_stage"]
    if "offload" in changed_axes:
        for key in ("offload_optimizer", "offload_param"):
            if key not in builtin_zero:
                zero.pop(key, None)
            elif "offload" in named_axes and keys.get(zero, f"{key}.device") != builtin_zero[key]["device"]:
                zero[key] = builtin_zero[key]
    if "hpz" in changed_axes:
        zero["zero_hpz_partition_size"] = point["hpz"]
    if point["overlap_comm"] != "default":
        zero["overlap_comm"] = point["overlap_comm"] == "true"
    if "quantize" in changed_axes:
        for key in ("zero_quantized_weights", "zero_quantized_gradients"):
            zero[key] = key in builtin_zero
    if point["scenario"] == "export" and point["zero_stage"] == 3:
        zero["stage3_gather_16bit_weights_on_model_save"] = True


def _set_precision(config: dict[str, Any], precision: str) -> None:
    for half in ("bf16", "fp16"):
        if half in config or half == precision:
            config.setdefault(half, {})["enabled"] = half == precision


def with_batch(config: dict[str, Any], point: Axes, sizes: Sizes) -> dict[str, Any]:
    """Returns the config with the cell's batch sizes."""
    batched = config | {
        "train_batch_size": sizes.global_batch,
        "train_micro_batch_size_per_gpu": sizes.micro_batch,
        "gradient_accumulation_steps": point["grad_accum"],
    }
    if point["parallel"] != "zero":
        del batched["train_batch_size"]  # as in the built-in config for AutoTP
    return batched


def fill_auto(
    config: dict[str, Any], point: Axes, recipe: Recipe, lr: float, steps: int, hidden_size: int | None
) -> dict[str, Any]:
    """Replaces each "auto" as transformers would, with the run's settings for its arguments.

    Any other key that is "auto" is removed, and so gets DeepSpeed's default.
    """
    lr = recipe.lr or keys.get_explicit(config, "optimizer.params.lr", lr)
    values = {
        "gradient_clipping": recipe.max_grad_norm,
        "optimizer.params.lr": lr,
        "optimizer.params.betas": [recipe.beta1, recipe.beta2],
        "optimizer.params.eps": recipe.eps,
        "optimizer.params.weight_decay": recipe.weight_decay,
        "scheduler.params.warmup_min_lr": 0,
        "scheduler.params.warmup_max_lr": lr,
        "scheduler.params.warmup_num_steps": max(1, recipe.warmup_steps),
        "scheduler.params.total_num_steps": steps,
        "bf16.enabled": point["precision"] == "bf16",
        "fp16.enabled": point["precision"] == "fp16",
    }
    for key, size in auto_sizes.of(hidden_size or 0).items():
        # Without a hidden size, the worker fills these in once it has the model.
        values[f"zero_optimization.{key}"] = size if hidden_size else "auto"
    return _fill_section(config, "", values)


def _fill_section(section: dict[str, Any], prefix: str, values: dict[str, Any]) -> dict[str, Any]:
    filled = {}
    for key, value in section.items():
        path = f"{prefix}{key}"
        if isinstance(value, dict):
            filled[key] = _fill_section(value, f"{path}.", values)
        elif value != "auto":
            filled[key] = value
        elif path in values:
            filled[key] = values[path]
    return filled
