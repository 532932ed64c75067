"""A cell's DeepSpeed config, where the user's is its base."""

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

SECTIONS = {"optimizer": "optimizer", "schedule": "scheduler"}  # by the axis that is `own` where the config has one
BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def with_axes(user: UserConfig, point: Axes, named: Collection[str], ours: dict[str, Any]) -> dict[str, Any]:
    """`ours` is what the cell would have had without the file. Only what an axis changes is taken from it."""
    config, own = copy.deepcopy(user.content), user_axes.axes_of(user)
    zero, our_zero = config["zero_optimization"], ours["zero_optimization"]
    changed = {name for name, value in own.items() if point[name] != value}
    zero["stage"] = point["zero_stage"]
    for part in ("offload_optimizer", "offload_param") if "offload" in changed else ():
        if part not in our_zero:
            zero.pop(part, None)
        elif "offload" in named and keys.get(zero, f"{part}.device") != our_zero[part]["device"]:
            zero[part] = our_zero[part]
    if "hpz" in changed:
        zero["zero_hpz_partition_size"] = point["hpz"]
    for key in ("zero_quantized_weights", "zero_quantized_gradients") if "quantize" in changed else ():
        zero[key] = key in our_zero
    for half in ("bf16", "fp16"):
        decided = "precision" in {*named, *changed} or user.precision != "fp32"
        if decided and (half in config or point["precision"] == half):
            config.setdefault(half, {})["enabled"] = point["precision"] == half
    if "grad_accum" in named:
        config["gradient_accumulation_steps"] = point["grad_accum"]
    for axis, section in (SECTIONS | {"parallel": "tensor_parallel"}).items():
        if axis in changed:
            config.pop(section, None)
    if "tensor_parallel" in ours:
        config["tensor_parallel"] = config.get("tensor_parallel", {}) | ours["tensor_parallel"]
    if point["clipping"] == "inactive":
        config["gradient_clipping"] = ours["gradient_clipping"]
    if point["scenario"] == "export" and point["zero_stage"] == 3:
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    if point["optimizer"] != "own" and point["scenario"] != "command":
        config |= {key: ours[key] for key in builtin.FOR_OUR_OPTIMIZER if key in ours}
    return config


def with_batch(config: dict[str, Any], point: Axes, sizes: Sizes) -> dict[str, Any]:
    batch = dict(zip(BATCH_KEYS, (sizes.global_batch, sizes.micro_batch, point["grad_accum"]), strict=True))
    return {
        key: value for key, value in (config | batch).items() if key != BATCH_KEYS[0] or point["parallel"] == "zero"
    }


def without_auto(
    config: dict[str, Any], point: Axes, recipe: Recipe, lr: float, steps: int, hidden_size: int | None
) -> dict[str, Any]:
    """As transformers fills it in, with the run's settings for its arguments. The rest takes DeepSpeed's defaults."""
    lr = recipe.lr or keys.given(config, "optimizer.params.lr", lr)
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
        **{f"{half}.enabled": point["precision"] == half for half in ("bf16", "fp16")},
        # Without a hidden size, the worker fills these in once it has the model.
        **{
            f"zero_optimization.{key}": size if hidden_size else "auto"
            for key, size in auto_sizes.of(hidden_size or 0).items()
        },
    }

    def fill(section: dict[str, Any], above: str) -> dict[str, Any]:
        return {
            key: fill(value, f"{above}{key}.")
            if isinstance(value, dict)
            else values[above + key]
            if value == "auto"
            else value
            for key, value in section.items()
            if value != "auto" or above + key in values
        }

    return fill(config, "")
