"""The optimizer and the schedule, built in one way for every driver and for the reference."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ...protocol.task_specs import TrainingSpec
from ..compat import deepspeed_api, support
from ..loops.base import Loop

_LORA_PLUS_RATIO = 4


def build(model: Any, spec: TrainingSpec, loop: Loop, masters: Mapping[Any, Any] | None = None) -> Any:
    """The optimizer of the config if it has one, and otherwise that of `matrix.optimizer`.

    With `masters`, it updates those copies in place of the model's own parameters.
    """
    masters = masters or {}
    if spec.optimizer in ("loraplus", "lorafa"):
        return _from_peft(model, spec, masters)
    trained = [(name, masters.get(weight, weight)) for name, weight in model.named_parameters() if weight.requires_grad]
    if from_config := spec.follows.get("optimizer"):  # DeepSpeed puts every parameter in one group
        return getattr(torch.optim, from_config["type"])(
            [parameter for _, parameter in trained], **from_config["params"]
        )
    every_group = [
        {"params": [parameter for name, parameter in trained if decays(name) == is_decayed], "weight_decay": decay}
        for is_decayed, decay in ((True, spec.weight_decay), (False, 0.0))
    ]
    groups = loop.change_groups([group for group in every_group if group["params"]], spec.lr)
    # One call over many tensors cannot mix split ones with whole ones.
    options = {"foreach": False} if spec.parallel == "tp" else {}
    if spec.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=spec.lr, momentum=spec.beta1, **options)
    return _adamw(spec)(groups, lr=spec.lr, betas=(spec.beta1, spec.beta2), eps=spec.eps, **options)


def _from_peft(model: Any, spec: TrainingSpec, masters: Mapping[Any, Any]) -> Any:
    """The reference takes peft's too, so a fault in it shows as a difference between the stacks' references."""
    create = support.require(
        "peft.optimizers", f"create_{spec.optimizer}_optimizer", f"a cell with optimizer={spec.optimizer}"
    )
    if spec.optimizer == "loraplus":
        settings = {"betas": (spec.beta1, spec.beta2), "eps": spec.eps, "loraplus_weight_decay": spec.weight_decay}
        optimizer = create(model, torch.optim.AdamW, lr=spec.lr, loraplus_lr_ratio=_LORA_PLUS_RATIO, **settings)
    else:
        config = model.peft_config["default"]
        optimizer = create(model, r=config.r, lora_alpha=config.lora_alpha, lr=spec.lr, weight_decay=spec.weight_decay)
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]  # as DeepSpeed does
    for group in optimizer.param_groups:
        group["params"] = [masters.get(parameter, parameter) for parameter in group["params"]]
    return optimizer


def build_schedule(optimizer: Any, spec: TrainingSpec, calls_a_step: int = 1) -> Any:
    """The user's scheduler, or a linear warm-up and decay. Ours never reaches zero, so that every step updates."""
    if from_config := spec.follows.get("scheduler"):
        return deepspeed_api.scheduler(from_config, optimizer)

    def factor(calls: int) -> float:
        done = calls // calls_a_step
        if spec.schedule == "constant":
            return 1.0
        if spec.schedule == "linear":  # Trainer's default
            return max(0.0, 1 - done / spec.steps)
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
