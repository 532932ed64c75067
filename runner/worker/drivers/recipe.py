"""The model, built in one way for every driver and for the reference."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from ...protocol import model_loading
from ...protocol.input_facts import read_facts
from ...protocol.task_specs import TrainingSpec
from .. import objectives
from ..compat import deepspeed_api, transformers_api
from ..errors import UnsupportedError
from ..inputs.row_format import configs_within
from ..models import configs, randomness
from ..objectives import router_loss
from . import adapters

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def auto_class(spec: TrainingSpec) -> Any:
    """The transformers class that builds and loads the model."""
    return objectives.of(spec.weights).auto_class(facts(spec)["model_type"])


def facts(spec: TrainingSpec) -> dict[str, Any]:
    """What was found out about the model when its weights were prepared."""
    return read_facts(Path(spec.weights))


def weights_dtype(spec: TrainingSpec) -> Any:
    """The dtype of the weights in use. Under autocast they stay in fp32."""
    return torch.float32 if spec.autocast else DTYPES[spec.precision]


def media_dtype(spec: TrainingSpec) -> Any:
    """The dtype of the images and sounds in a batch, which is the one that the model computes in."""
    if spec.wider:
        return torch.float64 if spec.precision == "fp32" else torch.float32
    return weights_dtype(spec)


def load_config(spec: TrainingSpec) -> Any:
    """The model's config, with dropout and the cache off, and its router loss as the cell asks."""
    config = configs.load(spec.weights)
    randomness.turn_off_in_config(config)
    if spec.defaults == "recipe":
        config.use_cache = False
        configs.turn_off_cache(config)
    for section in configs_within(config):
        if spec.router_loss != "default" and hasattr(section, "output_router_logits"):
            section.output_router_logits = spec.router_loss == "true"
    if spec.router_loss == "true" and not router_loss.is_asked_for(config):
        raise UnsupportedError(f"the config of this {config.model_type} model gives no weight to a router loss")
    return config


def load_base_model(spec: TrainingSpec, **options: Any) -> Any:
    """The model with no adapter. `options` go to `from_pretrained`."""
    config = load_config(spec)
    model = auto_class(spec).from_pretrained(
        spec.weights,
        config=config,
        attn_implementation=model_loading.attention(spec.attention, facts(spec)["has_sdpa"]),
        **transformers_api.dtype_argument(weights_dtype(spec)),
        **(transformers_api.plain_experts(config) if spec.driver == "reference" else {}),
        **options,
    )
    randomness.turn_off_in_model(model)
    is_split = spec.ds_config and spec.ds_config["zero_optimization"]["stage"] == 3
    if is_split and (spec.defaults == "recipe" or not deepspeed_api.knows_blocks_of_experts()):
        deepspeed_api.gather_experts_together(model)
    return model


def load_model(spec: TrainingSpec, **options: Any) -> Any:
    """The model ready to train, with its adapter and activation checkpointing."""
    return adapters.attach(load_without_adapter(spec, **options), spec).train()


def load_without_adapter(spec: TrainingSpec, **options: Any) -> Any:
    """The model ready for its adapter."""
    model = load_base_model(spec, **adapters.loading_options(spec, weights_dtype(spec)), **options)
    if spec.checkpointing == "none":
        return model
    if not model.supports_gradient_checkpointing:
        raise UnsupportedError(f"{type(model).__name__} has no activation checkpointing")
    model.gradient_checkpointing_enable({"use_reentrant": spec.checkpointing == "reentrant"})
    if spec.checkpointing.startswith("deepspeed"):
        model._set_gradient_checkpointing(True, deepspeed_api.checkpoint_function(spec.checkpointing, spec.ds_config))
    return model


def has_unused(spec: TrainingSpec) -> bool:
    """Whether DDP must be told that some parameters get no gradient."""
    return spec.loop == "extra_parameters" or bool(facts(spec).get("has_unused"))


def whole_shapes(spec: TrainingSpec) -> dict[str, Any]:
    """The shape of each parameter before any splitting, by name."""
    with torch.device("meta"):
        model = auto_class(spec).from_config(load_config(spec))
    return {name: parameter.shape for name, parameter in model.named_parameters()}
