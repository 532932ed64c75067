"""What a user's config says in the matrix's terms, and what the reference must do to follow it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from runner.dsconfig import keys
from runner.dsconfig.reader import UserConfig
from runner.plan import axes
from runner.plan.axes import Axes, Value

_ADAM = {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0}
_DEEPSPEEDS_OWN = ("lamb", "lion", "muon", "muadam", "muadamw", "musgd", "onebitadam", "onebitlamb", "zerooneadam")
# Where any of these is on, training is meant to differ from plain PyTorch's.
_CHANGE_THE_RESULT = (
    *(f"{name}.enabled" for name in ("amp", "torch_autocast", "curriculum_learning", "data_efficiency")),
    *("progressive_layer_drop.enabled", "quantize_training.enabled", "compression_training", "weight_quantization"),
    *("zero_optimization.zenflow", "zero_optimization.zero_quantized_nontrainable_weights"),
    *("fp16.fp16_master_weights_and_grads", "bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states"),
    *("data_types.param_dtype", "optimizer.params.fp32_optimizer_states"),
)


def axes_of(config: UserConfig) -> dict[str, Value]:
    content, zero = config.content, config.content["zero_optimization"]
    moved = [part for part in ("optimizer", "param") if f"offload_{part}" in zero]
    on_nvme = [part for part in moved if zero[f"offload_{part}"]["device"] == "nvme"]
    halves = [half for half in ("bf16", "fp16") if keys.given(content, f"{half}.enabled")]
    quantized = [part for part in ("gradients", "weights") if keys.given(zero, f"zero_quantized_{part}")]
    forced = "optimizer" in moved and keys.given(content, "zero_force_ds_cpu_optimizer")
    return {
        "zero_stage": 2 if zero.get("stage") == "auto" else zero.get("stage", 0),  # accelerate's default, DeepSpeed's
        "offload": "nvme" if on_nvme[1:] else "all" if moved[1:] else next(iter(moved), "none"),
        "hpz": max(1, keys.given(zero, "zero_hpz_partition_size", 1)),
        "quantize": next(iter(quantized), "none"),
        "precision": next(iter(halves), config.script_precision or config.precision),
        "grad_accum": keys.given(content, "gradient_accumulation_steps", 1),
        "parallel": "autotp" if keys.given(content, "tensor_parallel.autotp_size", 0) not in (0, 1) else "zero",
        "optimizer": "own" if "optimizer" in content else "deepspeed" if forced else "adamw",
        "schedule": "own" if "scheduler" in content else "warmup",
    }


def stated_axes(config: UserConfig) -> dict[str, Value]:
    """Without those that it leaves to the script, or to the runner's own recipe."""
    stated = axes_of(config)
    if keys.given(config.content, "gradient_accumulation_steps") is None:
        del stated["grad_accum"]
    if open_precisions(config) and stated["precision"] == "fp32":
        del stated["precision"]
    for axis, recipes in (("optimizer", "adamw"), ("schedule", "warmup")):
        if stated[axis] == recipes:
            del stated[axis]
    return stated


def open_precisions(config: UserConfig) -> list[str]:
    return [half for half in ("bf16", "fp16") if keys.get(config.content, f"{half}.enabled") == "auto"]


def fitted(point: Axes, config: UserConfig, named: Collection[str], ranks: int) -> dict[str, Value]:
    """The file's values that nobody named give way where they would do nothing, as they do in DeepSpeed."""
    changes: dict[str, Value] = {}
    if point["zero_stage"] != 3:
        offloads = point["zero_stage"] != 0 and point["offload"] in ("optimizer", "all", "nvme")
        changes |= {"offload": "optimizer" if offloads else "none", "hpz": 1, "quantize": "none"}
    if point["parallel"] in axes.WITHOUT_DEEPSPEED:
        changes |= {"optimizer": "adamw", "schedule": "warmup"}
    whole, micro = (keys.given(config.content, key) for key in ("train_batch_size", "train_micro_batch_size_per_gpu"))
    if whole and micro and "gradient_accumulation_steps" not in config.content and whole % (micro * ranks) == 0:
        changes["grad_accum"] = whole // (micro * ranks)
    return dict(point) | {name: value for name, value in changes.items() if name not in named}


def to_follow(config: dict[str, Any]) -> dict[str, Any]:
    """Of a cell's config. See `Training.follows`."""
    follows: dict[str, Any] = {} if "gradient_clipping" in config else {"default_clipping": True}
    if "scheduler" in config:
        follows["scheduler"] = config["scheduler"]
    if "optimizer" in config and (optimizer := _in_torch(config["optimizer"])):
        follows["optimizer"] = optimizer
    return follows


def why_unfollowed(config: dict[str, Any], precision: str) -> str | None:
    if "optimizer" in config and not _in_torch(config["optimizer"]):
        return f"the config's {config['optimizer']['type']} optimizer"
    for key in ("communication_data_type", "data_types.grad_accum_dtype"):
        if str(keys.get(config, key, "fp32")).lower().replace("bfp16", "bf16") not in ("fp32", precision):
            return f"the config's {key}"
    return next(
        (f"the config's {key.removesuffix('.enabled')}" for key in _CHANGE_THE_RESULT if keys.get(config, key)), None
    )


def _in_torch(section: dict[str, Any]) -> dict[str, Any] | None:
    name, params = section["type"].lower(), dict(section.get("params", {}))
    if name not in ("adam", "adamw"):
        own = name in _DEEPSPEEDS_OWN
        return None if own else {"type": "Adagrad" if name == "adagrad" else section["type"], "params": params}
    by_torch, decoupled = params.pop("torch_adam", False), params.pop("adam_w_mode", True) or name == "adamw"
    if not by_torch and (params.pop("bias_correction", True) is False or params.keys() - _ADAM.keys()):
        return None
    return {"type": "AdamW" if decoupled else "Adam", "params": params if by_torch else _ADAM | params}
