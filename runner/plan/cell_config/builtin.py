"""The DeepSpeed config of a cell without a user's config. It spells out each default that differs between releases."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from runner.plan.axes import OFFLOADS_OPTIMIZER, Axes
from runner.protocol import parallelism

# These let DeepSpeed accept an optimizer that the worker builds.
CLIENT_OPTIMIZER_KEYS = ("zero_force_ds_cpu_optimizer", "zero_allow_untested_optimizer")
_TUNED_ZERO_KEYS = (
    "reduce_bucket_size",
    "allgather_bucket_size",
    "stage3_prefetch_bucket_size",
    "stage3_param_persistence_threshold",
)
_DEFAULT_SCALE_POWER = 16
_LEAST_SCALE_POWER = 12  # below this, small gradients round to zero
_FUSED_OPTIMIZER_BUILDERS = {
    "adam": "FusedAdamBuilder",
    "adamw": "FusedAdamBuilder",
    "lion": "FusedLionBuilder",
    "lamb": "FusedLambBuilder",
}
_CPU_OPTIMIZER_BUILDERS = {
    "adam": "CPUAdamBuilder",
    "adamw": "CPUAdamBuilder",
    "lion": "CPULionBuilder",
    "muon": "CPUAdamBuilder",  # for the weights that are no matrices
    "adagrad": "CPUAdagradBuilder",
    "lamb": "FusedLambBuilder",  # there is none for the CPU
}


@dataclass(frozen=True)
class Sizes:
    """The sizes in a cell's config: its batches in rows, its world size, and ZeRO's buckets in elements."""

    global_batch: int
    micro_batch: int
    ranks: int
    bucket: int


def render(axes: Axes, sizes: Sizes, clip_norm: float, device: str, nvme_path: str | None) -> dict[str, Any]:
    """Builds the DeepSpeed config for a cell with these axes."""
    config: dict[str, Any] = {
        "train_batch_size": sizes.global_batch,
        "train_micro_batch_size_per_gpu": sizes.micro_batch,
        "gradient_accumulation_steps": axes["grad_accum"],
        "gradient_clipping": clip_norm,
        "steps_per_print": 1_000_000,
        "bf16": {"enabled": axes["precision"] == "bf16"},
        "fp16": {"enabled": axes["precision"] == "fp16"},
        "zero_optimization": _zero_section(axes, sizes.bucket, device, nvme_path),
    }
    if axes["precision"] == "fp16" and axes["scenario"] != "command":
        config["fp16"]["initial_scale_power"] = _initial_scale_power(sizes.ranks)
    if "offload_optimizer" in config["zero_optimization"]:
        # Keeps the cell's own optimizer. accelerate would even rebuild DeepSpeed's AdamW, as plain Adam.
        config["zero_force_ds_cpu_optimizer"] = False
    if axes["optimizer"] in ("sgd", "lorafa"):
        config["zero_allow_untested_optimizer"] = True
    if axes["parallel"] == "autotp":
        config["tensor_parallel"] = {"autotp_size": sizes.ranks}
    if axes["parallel"] == "autoep":
        config["expert_parallel"] = {"enabled": True, "autoep_size": parallelism.EXPERT_SHARDS}
    if axes["parallel"] == "ulysses":
        config["sequence_parallel_size"] = sizes.ranks
    if axes["parallel"] in (*parallelism.ONE_REPLICA, "pipeline"):
        del config["train_batch_size"]  # DeepSpeed checks it once before it knows that the ranks share their rows
    if axes["defaults"] == "library" and axes["scenario"] != "command":
        _leave_to_deepspeed(config, axes)
    return config


def _leave_to_deepspeed(config: dict[str, Any], axes: Axes) -> None:
    """Removes each key that no axis has asked for."""
    zero = config["zero_optimization"]
    for key in _TUNED_ZERO_KEYS:
        zero.pop(key, None)
    if axes["overlap_comm"] == "default":
        zero.pop("overlap_comm", None)
    if axes["hpz"] == 1:
        zero.pop("zero_hpz_partition_size", None)
    if axes["clipping"] == "active":
        del config["gradient_clipping"]
    del config["steps_per_print"]
    for offload in ("offload_optimizer", "offload_param"):
        zero.get(offload, {}).pop("pin_memory", None)


def _initial_scale_power(ranks: int) -> int:
    """DeepSpeed's default of 16, lowered on many ranks so that overflows do not use up a short run's steps.

    Each rank's loss is a mean over its own rows, so twice the ranks make each row's gradients twice as large.
    """
    return max(_LEAST_SCALE_POWER, _DEFAULT_SCALE_POWER - math.ceil(math.log2(ranks)))


def _zero_section(axes: Axes, bucket_size: int, device: str, nvme_path: str | None) -> dict[str, Any]:
    stage = axes["zero_stage"]
    zero: dict[str, Any] = {"stage": stage}
    if stage != 0:
        overlaps = stage == 3 if axes["overlap_comm"] == "default" else axes["overlap_comm"] == "true"
        zero |= {"overlap_comm": overlaps, "reduce_bucket_size": bucket_size, "allgather_bucket_size": bucket_size}
    if stage == 3:
        zero |= {
            "stage3_prefetch_bucket_size": bucket_size,
            "stage3_param_persistence_threshold": 0,  # or a tiny model would never be gathered
            "zero_hpz_partition_size": axes["hpz"],
        }
        if axes["scenario"] == "export":
            zero["stage3_gather_16bit_weights_on_model_save"] = True
    for part in ("optimizer", "param"):
        if axes["offload"] in (part, "all", "nvme"):
            zero[f"offload_{part}"] = {"device": "cpu", "pin_memory": device == "cuda"}
        if axes["offload"] == "nvme":
            zero[f"offload_{part}"]["device"] = "nvme"
            if nvme_path:
                zero[f"offload_{part}"]["nvme_path"] = nvme_path
    if axes["offload"] == "nvme":  # the defaults would keep a small model in memory, behind buffers of gigabytes
        zero["offload_param"] |= {"max_in_cpu": 0, "buffer_size": 2 * bucket_size, "buffer_count": 16}
    if axes["quantize"] != "none":
        zero[f"zero_quantized_{axes['quantize']}"] = True
    return zero


def compiled_ops(axes: Axes, config: dict[str, Any] | None = None) -> list[str]:
    """Names the builders of the DeepSpeed ops that a cell loads."""
    if axes["scenario"] == "command":  # a user's command compiles what it needs by itself
        return []
    config = config or {}
    builders = []
    if optimizer_builder := _optimizer_builder(axes, config.get("optimizer", {})):
        builders.append(optimizer_builder)
    zero_values = config.get("zero_optimization", {}).values()
    config_uses_nvme = any(isinstance(value, dict) and value.get("device") == "nvme" for value in zero_values)
    if axes["offload"] == "nvme" or config_uses_nvme:
        builders.append("AsyncIOBuilder")
    if axes["quantize"] != "none":
        builders.append("QuantizerBuilder")
    return builders


def _optimizer_builder(axes: Axes, section: dict[str, Any]) -> str | None:
    if section.get("params", {}).get("torch_adam"):
        return None
    kind = "adam" if axes["optimizer"] == "deepspeed" else section.get("type", "").lower()
    if axes["offload"] in OFFLOADS_OPTIMIZER:
        return _CPU_OPTIMIZER_BUILDERS.get(kind)
    return _FUSED_OPTIMIZER_BUILDERS.get(kind)
