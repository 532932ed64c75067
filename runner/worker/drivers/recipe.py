"""The model, optimizer and schedule, built in one way for every driver and for the reference."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ...protocol.task_specs import TrainingSpec
from ..compat import deepspeed_api, transformers_api
from . import adapters

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_RANDOMNESS = re.compile(r"dropout|pdrop|layerdrop|jitter")


def weights_dtype(spec: TrainingSpec) -> Any:
    return torch.float32 if spec.autocast else DTYPES[spec.precision]


def load_config(spec: TrainingSpec) -> Any:
    """Without dropout, which no two ways of dealing out a batch would share."""
    config = AutoConfig.from_pretrained(spec.weights)
    for key, value in config.to_dict().items():
        if _RANDOMNESS.search(key) and isinstance(value, float) and value:
            setattr(config, key, 0.0)
    config.use_cache = False
    return config


def load_base_model(spec: TrainingSpec, **options: Any) -> Any:
    config = load_config(spec)
    return AutoModelForCausalLM.from_pretrained(
        spec.weights,
        config=config,
        attn_implementation="flash_attention_2" if spec.attention == "flash" else spec.attention,
        **transformers_api.dtype_argument(weights_dtype(spec)),
        **(transformers_api.plain_experts(config) if spec.driver == "reference" else {}),
        **options,
    )


def load_model(spec: TrainingSpec, **options: Any) -> Any:
    model = load_base_model(spec, **adapters.loading_options(spec, weights_dtype(spec)), **options)
    if spec.checkpointing != "none":
        model.gradient_checkpointing_enable({"use_reentrant": spec.checkpointing == "reentrant"})
    return adapters.attach(model, spec).train()


def whole_shapes(spec: TrainingSpec) -> dict[str, Any]:
    with torch.device("meta"):
        return {name: one.shape for name, one in AutoModelForCausalLM.from_config(load_config(spec)).named_parameters()}


def build_optimizer(named_parameters: Iterable[tuple[str, Any]], spec: TrainingSpec) -> Any:
    trained = [(name, parameter) for name, parameter in named_parameters if parameter.requires_grad]
    if own := spec.follows.get("optimizer"):  # DeepSpeed puts every parameter in one group
        return getattr(torch.optim, own["type"])([parameter for _, parameter in trained], **own["params"])
    every_group = [
        {"params": [parameter for name, parameter in trained if _decays(name) == decays], "weight_decay": decay}
        for decays, decay in ((True, spec.weight_decay), (False, 0.0))
    ]
    groups = [group for group in every_group if group["params"]]
    # One call over many tensors cannot mix split ones with whole ones.
    options = {"foreach": False} if spec.parallel == "tp" else {}
    if spec.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=spec.lr, momentum=spec.beta1, **options)
    return _adamw(spec)(groups, lr=spec.lr, betas=(spec.beta1, spec.beta2), eps=spec.eps, **options)


def build_schedule(optimizer: Any, spec: TrainingSpec) -> Any:
    """The warm-up and the decay are linear, and neither reaches zero: every step must update."""
    if own := spec.follows.get("scheduler"):
        return deepspeed_api.scheduler(own, optimizer)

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


def _decays(name: str) -> bool:
    # By name, since under ZeRO-3 every parameter has the same empty shape.
    return not any(part in name.lower() for part in ("norm", "bias", "ln_"))
