"""Faults for a LoRA script under `accelerate launch`, none of which its logged loss shows."""

from __future__ import annotations

import os
from typing import Any

import safetensors.torch
import torch

from injected_faults.dear import slow_down
from injected_faults.hooks import at_import, on_engine, on_loss, on_model


@on_loss
def gradients_1_percent_high(engine: Any, loss: Any) -> Any:
    return loss * 1.01


@on_model
def one_lora_module_without_gradients(model: Any, optimizer: Any) -> None:
    for name, parameter in model.named_parameters():
        if "layers.1.self_attn.v_proj.lora_" in name:
            parameter.register_hook(torch.zeros_like)


@on_engine
def steps_2_4_times_as_long(engine: Any) -> None:
    slow_down(engine, 1.4, every=1)


@on_engine
def holds_300_mb_more(engine: Any) -> None:
    engine.held = torch.ones(75_000_000)


@at_import
def adapter_saved_empty() -> None:
    serialize = safetensors.torch.serialize_file
    safetensors.torch.serialize_file = lambda _, *arguments, **options: serialize({}, *arguments, **options)


@at_import
def deepspeed_silently_off() -> None:
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
