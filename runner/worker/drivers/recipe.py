"""The model, optimizer and schedule, built in one way for every driver and for the reference."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from .. import versions
from ..protocol import Training

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load_model(spec: Training) -> Any:
    model = AutoModelForCausalLM.from_pretrained(
        spec.weights, attn_implementation=spec.attention, **versions.dtype_argument(DTYPES[spec.precision])
    )
    model.config.use_cache = False
    return model.train()


def build_optimizer(named_parameters: Iterable[tuple[str, Any]], spec: Training) -> Any:
    trained = [(name, parameter) for name, parameter in named_parameters if parameter.requires_grad]
    groups = [
        {"params": [parameter for name, parameter in trained if _decays(name) == decays], "weight_decay": decay}
        for decays, decay in ((True, spec.weight_decay), (False, 0.0))
    ]
    used = [group for group in groups if group["params"]]
    return torch.optim.AdamW(used, lr=spec.lr, betas=(spec.beta1, spec.beta2), eps=spec.eps)


def build_schedule(optimizer: Any, spec: Training) -> Any:
    """A linear warm-up and a linear decay, neither of which reaches zero: every step must update."""

    def factor(done: int) -> float:
        return min((done + 1) / (spec.warmup_steps + 1), 1 - 0.5 * (done - spec.warmup_steps) / spec.steps)

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def _decays(name: str) -> bool:
    # By name, since under ZeRO-3 every parameter has the same empty shape.
    return not any(part in name.lower() for part in ("norm", "bias", "ln_"))
