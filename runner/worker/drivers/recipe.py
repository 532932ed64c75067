"""The model, optimizer and schedule, built in one way for every driver and for the reference."""

from __future__ import annotations

from collections.abc import Iterable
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
    if spec.ds_config and spec.ds_config["zero_optimization"]["stage"] == 3:
        deepspeed_api.gather_experts_together(model)
    return model


def load_model(spec: TrainingSpec, **options: Any) -> Any:
    """The model ready to train, with its adapter and activation checkpointing."""
    model = load_base_model(spec, **adapters.loading_options(spec, weights_dtype(spec)), **options)
    if spec.checkpointing != "none":
        if not model.supports_gradient_checkpointing:
            raise UnsupportedError(f"{type(model).__name__} has no activation checkpointing")
        model.gradient_checkpointing_enable({"use_reentrant": spec.checkpointing == "reentrant"})
    return adapters.attach(model, spec).train()


def whole_shapes(spec: TrainingSpec) -> dict[str, Any]:
    """The shape of each parameter before any splitting, by name."""
    with torch.device("meta"):
        model = auto_class(spec).from_config(load_config(spec))
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def build_optimizer(named_parameters: Iterable[tuple[str, Any]], spec: TrainingSpec) -> Any:
    """The optimizer of the user's config if it has one, and otherwise that of `matrix.optimizer`."""
    trained = [(name, parameter) for name, parameter in named_parameters if parameter.requires_grad]
    if from_config := spec.follows.get("optimizer"):  # DeepSpeed puts every parameter in one group
        return getattr(torch.optim, from_config["type"])(
            [parameter for _, parameter in trained], **from_config["params"]
        )
    every_group = [
        {"params": [parameter for name, parameter in trained if decays(name) == is_decayed], "weight_decay": decay}
        for is_decayed, decay in ((True, spec.weight_decay), (False, 0.0))
    ]
    groups = [group for group in every_group if group["params"]]
    # One call over many tensors cannot mix split ones with whole ones.
    options = {"foreach": False} if spec.parallel == "tp" else {}
    if spec.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=spec.lr, momentum=spec.beta1, **options)
    return _adamw(spec)(groups, lr=spec.lr, betas=(spec.beta1, spec.beta2), eps=spec.eps, **options)


def build_schedule(optimizer: Any, spec: TrainingSpec) -> Any:
    """The user's scheduler, or a linear warm-up and decay. Ours never reaches zero, so that every step updates."""
    if from_config := spec.follows.get("scheduler"):
        return deepspeed_api.scheduler(from_config, optimizer)

    def factor(done: int) -> float:
        if spec.schedule == "constant":
            return 1.0
        return min((done + 1) / (spec.warmup_steps + 1), 1 - 0.5 * (done - spec.warmup_steps) / spec.steps)

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def _adamw(spec: TrainingSpec) -> Any:
    if spec.optimizer == "adamw":
        return torch.optim.AdamW
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

    return DeepSpeedCPUAdam if "offload_optimizer" in (spec.ds_config or {})["zero_optimization"] else FusedAdam


def decays(name: str) -> bool:
    """Whether a parameter gets weight decay. It goes by name, since under ZeRO-3 all have the same empty shape."""
    return not any(part in name.lower() for part in ("norm", "bias", "ln_"))
