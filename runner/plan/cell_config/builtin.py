"""A cell's DeepSpeed config. It spells out each default that has moved between releases."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from runner.plan.axes import Axes

FOR_OUR_OPTIMIZER = ("zero_force_ds_cpu_optimizer", "zero_allow_untested_optimizer")


@dataclass(frozen=True)
class Sizes:
    global_batch: int
    micro_batch: int
    ranks: int
    bucket: int


def render(axes: Axes, sizes: Sizes, clip: float, device: str, nvme_path: str | None) -> dict[str, Any]:
    config: dict[str, Any] = {
        "train_batch_size": sizes.global_batch,
        "train_micro_batch_size_per_gpu": sizes.micro_batch,
        "gradient_accumulation_steps": axes["grad_accum"],
        "gradient_clipping": clip,
        "steps_per_print": 1_000_000,
        "bf16": {"enabled": axes["precision"] == "bf16"},
        "fp16": {"enabled": axes["precision"] == "fp16"},
        "zero_optimization": _zero(axes, sizes.bucket, device, nvme_path),
    }
    if "offload_optimizer" in config["zero_optimization"]:
        # Keeps the cell's own optimizer. accelerate would even rebuild DeepSpeed's AdamW, as plain Adam.
        config["zero_force_ds_cpu_optimizer"] = False
    if axes["optimizer"] == "sgd":
        config["zero_allow_untested_optimizer"] = True
    if axes["parallel"] == "autotp":
        config["tensor_parallel"] = {"autotp_size": sizes.ranks}
        del config["train_batch_size"]  # DeepSpeed checks it once before it knows that the ranks share their rows
    return config


def _zero(axes: Axes, bucket_size: int, device: str, nvme_path: str | None) -> dict[str, Any]:
    stage = axes["zero_stage"]
    zero: dict[str, Any] = {"stage": stage}
    if stage != 0:
        zero |= {"overlap_comm": stage == 3, "reduce_bucket_size": bucket_size, "allgather_bucket_size": bucket_size}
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
            zero[f"offload_{part}"] |= {"device": "nvme"} | ({"nvme_path": nvme_path} if nvme_path else {})
    if axes["offload"] == "nvme":  # the defaults would keep a small model in memory, behind buffers of gigabytes
        zero["offload_param"] |= {"max_in_cpu": 0, "buffer_size": 2 * bucket_size, "buffer_count": 16}
    if axes["quantize"] != "none":
        zero[f"zero_quantized_{axes['quantize']}"] = True
    return zero


def compiled_ops(axes: Axes, config: dict[str, Any] | None = None) -> list[str]:
    """The builders of the DeepSpeed ops that a cell loads."""
    if axes["scenario"] == "command":  # which compiles what it needs
        return []
    own, zero = ((config or {}).get(key, {}) for key in ("optimizer", "zero_optimization"))
    kind = "adam" if axes["optimizer"] == "deepspeed" else own.get("type", "").lower().replace("adamw", "adam")
    kind = "" if own.get("params", {}).get("torch_adam") else kind
    offloads_optimizer = axes["offload"] in ("optimizer", "all", "nvme")
    on_nvme = any(isinstance(part, dict) and part.get("device") == "nvme" for part in zero.values())
    needs = {
        **{f"CPU{one.title()}Builder": kind == one and offloads_optimizer for one in ("adam", "lion", "adagrad")},
        **{f"Fused{one.title()}Builder": kind == one and not offloads_optimizer for one in ("adam", "lion")},
        "FusedLambBuilder": kind == "lamb",
        "AsyncIOBuilder": axes["offload"] == "nvme" or on_nvme,
        "QuantizerBuilder": axes["quantize"] != "none",
    }
    return [builder for builder, needed in needs.items() if needed]
