"""A cell's DeepSpeed config. It spells out each default that has moved between releases."""

from __future__ import annotations

from typing import Any

from runner.plan.axes import Axes


def render(axes: Axes, *, micro_batch: int, ranks: int, clip: float, bucket_size: int, device: str) -> dict[str, Any]:
    config: dict[str, Any] = {
        "train_batch_size": micro_batch * ranks * int(axes["grad_accum"]),
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_accumulation_steps": axes["grad_accum"],
        "gradient_clipping": clip,
        "steps_per_print": 1_000_000,
        "bf16": {"enabled": axes["precision"] == "bf16"},
        "fp16": {"enabled": axes["precision"] == "fp16"},
        "zero_optimization": _zero(axes, bucket_size, device),
    }
    if axes["offload"] in ("optimizer", "all"):
        config["zero_force_ds_cpu_optimizer"] = False  # torch's AdamW, which needs no compiled op
    return config


def _zero(axes: Axes, bucket_size: int, device: str) -> dict[str, Any]:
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
    for part in ("optimizer", "param"):
        if axes["offload"] in (part, "all"):
            zero[f"offload_{part}"] = {"device": "cpu", "pin_memory": device == "cuda"}
    if axes["quantize"] != "none":
        zero[f"zero_quantized_{axes['quantize']}"] = True
    return zero
