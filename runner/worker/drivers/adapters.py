"""peft's methods, and QLoRA through bitsandbytes."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import transformers

from ...protocol.messages import HAS_NO_KEY
from ...protocol.task_specs import TrainingSpec
from .. import objectives
from ..compat import support
from ..errors import UnsupportedError
from ..loops.base import fixed_noise, gathered

_RANK = 4
_EVERY_LAYER = {"target_modules": "all-linear"}
_PROMPT = {"num_virtual_tokens": 4}
# By method, what the recipe sets in its config.
_SETTINGS: dict[str, dict[str, Any]] = {
    "lora": _EVERY_LAYER | {"r": _RANK, "lora_alpha": 2 * _RANK},
    "loha": _EVERY_LAYER | {"r": _RANK},
    "lokr": _EVERY_LAYER | {"r": _RANK},
    "oft": _EVERY_LAYER,
    "vera": {"r": _RANK},
    "trainable_tokens": {"token_indices": [32, 97, 101]},  # a space, a and e, where tokens are bytes
    "prefix_tuning": _PROMPT,
    "prompt_tuning": _PROMPT,
    "p_tuning": _PROMPT | {"encoder_hidden_size": 16},
}
# These begin as copies of the model's own weights, or are computed from them.
_FROM_THE_MODEL = ("modules_to_save", "trainable_tokens", "lora_magnitude_vector", "ln_tuning")
_SPREAD_OF_A_CONSTANT = 0.02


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
    method = "lora" if spec.adapter == "qlora" else spec.adapter
    options = dict(spec.peft_options)
    kind = str(options.pop("peft_type", method)).upper()
    config_class = support.require("peft", "PEFT_TYPE_TO_CONFIG_MAPPING", f"adapter={spec.adapter}").get(kind)
    if config_class is None:
        raise UnsupportedError(f"this peft has no method {kind}")
    known = inspect.signature(config_class).parameters
    if unknown := sorted(options.keys() - known.keys()):
        raise UnsupportedError(f"{config_class.__name__} {HAS_NO_KEY} {unknown[0]}")
    has_a_default_for_each = method == "lora" and spec.defaults == "library"
    settings = {} if has_a_default_for_each else _SETTINGS.get(method, {})
    settings = {name: value for name, value in settings.items() if name in known}
    return config_class(**settings | options, task_type=objectives.of(spec.weights).peft_task_type)


def set_initial_weights(model: Any, spec: TrainingSpec) -> None:
    """Replaces what peft drew at random by values that depend only on the name.

    The recipe also moves the weights that begin as a constant, such as LoRA's B, or A's first gradients would be zero.
    """
    if isinstance(spec.peft_options.get("init_lora_weights"), str):  # such as PiSSA, from the model's weights
        return
    keeps_constants = spec.defaults == "library" or spec.trl == "dpo"
    of_the_adapter = ("default", "prompt_encoder")
    for name, parameter in model.named_parameters():
        is_new = parameter.requires_grad and any(part in name for part in of_the_adapter)
        if not is_new or any(part in name for part in _FROM_THE_MODEL):
            continue
        with gathered([parameter], to_change=True):
            weights = parameter.data
            noise = fixed_noise(name, weights.shape).to(weights.device) / weights.shape[-1] ** 0.5
            if not (weights == weights.flatten()[0]).all():
                weights.copy_(noise.bfloat16())
            elif not keeps_constants:
                weights.copy_((weights + _SPREAD_OF_A_CONSTANT * noise).bfloat16())
