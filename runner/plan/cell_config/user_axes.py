"""Reads a user's DeepSpeed config as values of the matrix's axes."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from runner.dsconfig import keys
from runner.dsconfig.reader import UserConfig
from runner.plan import axes
from runner.plan.axes import Axes, Point


def from_config(config: UserConfig) -> Point:
    """Returns the value of each axis that a DeepSpeed config can set, with defaults for what it leaves out."""
    content = config.content
    zero = content["zero_optimization"]
    stage = zero.get("stage", 0)
    autotp_size = keys.get_explicit(content, "tensor_parallel.autotp_size", 0)
    return {
        "zero_stage": 2 if stage == "auto" else stage,  # 2 is accelerate's default
        "offload": _offload(zero),
        "hpz": max(1, keys.get_explicit(zero, "zero_hpz_partition_size", 1)),
        "quantize": _quantize(zero),
        "precision": _precision(config),
        "grad_accum": keys.get_explicit(content, "gradient_accumulation_steps", 1),
        "parallel": "zero" if autotp_size in (0, 1) else "autotp",
        "optimizer": _optimizer(content),
        "schedule": "own" if "scheduler" in content else "warmup",
    }


def stated_axes(config: UserConfig) -> Point:
    """Returns the config's axes without those that it leaves to the script, or to the runner's own recipe."""
    stated = from_config(config)
    if keys.get_explicit(config.content, "gradient_accumulation_steps") is None:
        del stated["grad_accum"]
    if auto_precisions(config) and stated["precision"] == "fp32":
        del stated["precision"]
    if stated["optimizer"] == "adamw":
        del stated["optimizer"]
    if stated["schedule"] == "warmup":
        del stated["schedule"]
    return stated


def auto_precisions(config: UserConfig) -> list[str]:
    """Lists the half precisions whose `enabled` is "auto"."""
    return [half for half in ("bf16", "fp16") if keys.get(config.content, f"{half}.enabled") == "auto"]


def adjust_unnamed_axes(point: Axes, config: UserConfig, named_axes: Collection[str], ranks: int) -> Point:
    """Adjusts the axes that came from the config, and that the user did not name, as DeepSpeed would.

    Settings unused at the point's ZeRO stage are dropped, and grad_accum follows from the config's batch sizes.
    """
    changes: Point = {}
    if point["zero_stage"] != 3:
        offloads_optimizer = point["zero_stage"] != 0 and point["offload"] in axes.OFFLOADS_OPTIMIZER
        changes |= {"offload": "optimizer" if offloads_optimizer else "none", "hpz": 1, "quantize": "none"}
    if point["parallel"] in axes.WITHOUT_DEEPSPEED:
        changes |= {"optimizer": "adamw", "schedule": "warmup"}
    global_batch = keys.get_explicit(config.content, "train_batch_size")
    micro_batch = keys.get_explicit(config.content, "train_micro_batch_size_per_gpu")
    if global_batch and micro_batch and "gradient_accumulation_steps" not in config.content:
        grad_accum, remainder = divmod(global_batch, micro_batch * ranks)
        if remainder == 0:
            changes["grad_accum"] = grad_accum
    return dict(point) | {name: value for name, value in changes.items() if name not in named_axes}


def _offload(zero: dict[str, Any]) -> str:
    devices = {part: zero[f"offload_{part}"]["device"] for part in ("optimizer", "param") if f"offload_{part}" in zero}
    if not devices:
        return "none"
    if len(devices) == 1:
        return next(iter(devices))
    return "nvme" if all(device == "nvme" for device in devices.values()) else "all"


def _quantize(zero: dict[str, Any]) -> str:
    for part in ("gradients", "weights"):
        if keys.get_explicit(zero, f"zero_quantized_{part}"):
            return part
    return "none"


def _precision(config: UserConfig) -> str:
    for half in ("bf16", "fp16"):
        if keys.get_explicit(config.content, f"{half}.enabled"):
            return half
    return config.script_precision or config.precision


def _optimizer(content: dict[str, Any]) -> str:
    if "optimizer" in content:
        return "own"
    if "offload_optimizer" in content["zero_optimization"] and keys.get_explicit(
        content, "zero_force_ds_cpu_optimizer"
    ):
        return "deepspeed"
    return "adamw"
