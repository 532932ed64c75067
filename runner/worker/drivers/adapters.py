"""LoRA through peft, and QLoRA through bitsandbytes."""

from __future__ import annotations

import hashlib
import inspect
from typing import Any

import torch
import transformers

from ...protocol.task_specs import TrainingSpec
from .. import objectives
from ..compat import support

_RANK = 4
_SPREAD = {"lora_A": 1.0, "lora_B": 0.02}


def loading_options(spec: TrainingSpec, dtype: Any) -> dict[str, Any]:
    """The further arguments of `from_pretrained` that the adapter needs."""
    if spec.adapter != "qlora":
        return {}
    support.require("bitsandbytes.nn", "Linear4bit", "QLoRA")
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.float32 if spec.wider else dtype,
        bnb_4bit_quant_storage=dtype,  # which lets ZeRO shard it with the rest
    )
    return {"quantization_config": quantization}


def attach(model: Any, spec: TrainingSpec) -> Any:
    """The model with the cell's adapter, whose weights are the same on every stack and rank."""
    if spec.adapter == "none":
        return model
    get_peft_model = support.require("peft", "get_peft_model", "LoRA")
    lora_config = support.require("peft", "LoraConfig", "LoRA")
    if spec.checkpointing == "reentrant":
        model.enable_input_require_grads()
    # The adapters take the model's precision. A peft without this argument always leaves them so.
    can_upcast = "autocast_adapter_dtype" in inspect.signature(get_peft_model).parameters
    model = get_peft_model(
        model,
        lora_config(
            r=_RANK,
            lora_alpha=2 * _RANK,
            target_modules="all-linear",
            task_type=objectives.of(spec.weights).peft_task_type,
        ),
        **({"autocast_adapter_dtype": False} if can_upcast else {}),
    )
    for name, parameter in model.named_parameters():
        for part, spread in _SPREAD.items():
            if part in name:
                parameter.data.copy_(_fixed_noise(name, parameter) * spread / parameter.shape[1] ** 0.5)
    return model


def _fixed_noise(name: str, parameter: Any) -> Any:
    """Values that depend only on the name. B is not left at zero, or A's first gradients would all be zero."""
    noise = bytearray(hashlib.shake_128(name.encode()).digest(parameter.numel()))
    return torch.frombuffer(noise, dtype=torch.int8).float().view(parameter.shape) / 128
