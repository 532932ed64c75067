"""peft's methods, and QLoRA through bitsandbytes."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import transformers

from ...protocol import peft_methods
from ...protocol.messages import HAS_NO_KEY
from ...protocol.task_specs import TrainingSpec
from .. import objectives
from ..compat import support
from ..errors import UnsupportedError
from ..loops import adapter_weights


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
    get_peft_model = support.require("peft", "get_peft_model", f"adapter={spec.adapter}")
    if spec.checkpointing in ("reentrant", "deepspeed"):
        model.enable_input_require_grads()
    options = {}
    # In the recipe the adapters take the model's precision. A peft without this argument always leaves them so.
    if spec.defaults == "recipe" and "autocast_adapter_dtype" in inspect.signature(get_peft_model).parameters:
        options["autocast_adapter_dtype"] = False
    model = get_peft_model(model, config(spec), **options)
    set_initial_weights(model, spec)
    return model


def config(spec: TrainingSpec) -> Any:
    """peft's config. Raises `UnsupportedError` if this peft lacks the method, or one of the cell's options."""
    arguments = peft_methods.config_of(spec.adapter, spec.defaults, spec.peft_options)
    kind = arguments.pop("peft_type")
    config_class = support.require("peft", "PEFT_TYPE_TO_CONFIG_MAPPING", f"adapter={spec.adapter}").get(kind)
    if config_class is None:
        raise UnsupportedError(f"this peft has no method {kind}")
    if unknown := sorted(arguments.keys() - inspect.signature(config_class).parameters.keys()):
        raise UnsupportedError(f"this {config_class.__name__} {HAS_NO_KEY} {unknown[0]}")
    return config_class(**arguments, task_type=objectives.of(spec.weights).peft_task_type)


def set_initial_weights(model: Any, spec: TrainingSpec) -> None:
    """For a model that has been given the cell's adapter."""
    adapter_weights.set_initial_weights(model, peft_methods.keeps_constants(spec.defaults, spec.trl))


def may_not_fit(spec: TrainingSpec) -> bool:
    """Whether the adapter needs layers that a model may lack. The recipe's LoRA finds its own in any model."""
    is_plain_lora = spec.adapter in ("lora", "qlora") and not spec.peft_options and spec.defaults == "recipe"
    return spec.adapter != "none" and not is_plain_lora
