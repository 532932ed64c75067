"""What the plain PyTorch reference must take from a user's config to train in the same way, and what it cannot."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from runner.dsconfig import keys

_DEEPSPEED_ADAM_DEFAULTS = {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0}
_DEEPSPEED_ONLY_OPTIMIZERS = (
    "lamb",
    "lion",
    "muon",
    "muadam",
    "muadamw",
    "musgd",
    "onebitadam",
    "onebitlamb",
    "zerooneadam",
)
# Where any of these is on, training is meant to differ from plain PyTorch's.
_RESULT_CHANGING_KEYS = (
    "amp.enabled",
    "torch_autocast.enabled",
    "curriculum_learning.enabled",
    "data_efficiency.enabled",
    "progressive_layer_drop.enabled",
    "quantize_training.enabled",
    "compression_training",
    "weight_quantization",
    "zero_optimization.zenflow",
    "zero_optimization.zero_quantized_nontrainable_weights",
    *keys.HALF_PRECISION_STATE,
    "data_types.param_dtype",
    "optimizer.params.fp32_optimizer_states",
    "data_types.buffer_dtype",
    "quantization.subchannel.enabled",
)
# The arguments of Trainer and TRL that are meant to leave the result as it is.
_NEUTRAL_TRAINER_OPTIONS = re.compile(
    r"(fsdp_config|accelerator_config\.(?!split_batches|gradient_acc)|dataloader_|ddp_|eval_|save_|include_|dataset_|torch_compile|torch_empty_cache"
    r"|gradient_checkpointing|activation_|skip_memory_metrics|prediction_loss_only|batch_eval_metrics|padding_free"
    r"|pad_to_multiple_of|precompute_ref_|restore_callback_states|full_determinism|logging_|remove_unused_columns).*"
)


def follows_option(name: str) -> bool:
    """Whether a reference takes this option from its cells."""
    return name.startswith(("peft.", "ds.optimizer", "ds.scheduler", "ds.gradient_clipping", "ds.zero_allow"))


def from_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the clipping, scheduler and optimizer that the reference takes from a cell's config: `Cell.follows`."""
    settings: dict[str, Any] = {}
    if "gradient_clipping" not in config:
        settings["default_clipping"] = True
    if "scheduler" in config:
        settings["scheduler"] = config["scheduler"]
    if "optimizer" in config and (optimizer := _torch_optimizer(config["optimizer"])):
        settings["optimizer"] = optimizer
    return settings


def unsupported_feature(config: dict[str, Any], precision: str) -> str | None:
    """Names the first feature of a cell's config that plain PyTorch cannot match, if any: `Cell.unfollowed`."""
    if "optimizer" in config and not _torch_optimizer(config["optimizer"]):
        return f"the config's {config['optimizer']['type']} optimizer"
    for key in ("communication_data_type", "data_types.grad_accum_dtype"):
        dtype = str(keys.get(config, key, "fp32")).lower().replace("bfp16", "bf16")
        if dtype not in ("fp32", precision):
            return f"the config's {key}"
    if config.get("gradient_allreduce_op") == "sum":
        return "the config's gradient_allreduce_op"
    for key in _RESULT_CHANGING_KEYS:
        if keys.get(config, key):
            return f"the config's {key.removesuffix('.enabled')}"
    return None


def unsupported_trainer_option(keys_set: Iterable[str]) -> str | None:
    """Names the first of these arguments of Trainer that may change the result in a way that plain PyTorch lacks."""
    return next((f"trainer.{key}" for key in keys_set if not _NEUTRAL_TRAINER_OPTIONS.fullmatch(key)), None)


def _torch_optimizer(section: dict[str, Any]) -> dict[str, Any] | None:
    """Translates a config's optimizer into a class of torch.optim and its arguments. None if torch has no match."""
    name = section["type"].lower()
    params = dict(section.get("params", {}))
    if name in _DEEPSPEED_ONLY_OPTIMIZERS:
        return None
    if name == "adagrad":
        return {"type": "Adagrad", "params": params}
    if name not in ("adam", "adamw"):
        return {"type": section["type"], "params": params}

    uses_torch_adam = params.pop("torch_adam", False)
    adam_w_mode = params.pop("adam_w_mode", True)
    torch_class = "AdamW" if adam_w_mode or name == "adamw" else "Adam"
    if uses_torch_adam:
        return {"type": torch_class, "params": params}
    bias_correction = params.pop("bias_correction", True)
    unknown_params = params.keys() - _DEEPSPEED_ADAM_DEFAULTS.keys()
    if bias_correction is False or unknown_params:
        return None
    return {"type": torch_class, "params": _DEEPSPEED_ADAM_DEFAULTS | params}
