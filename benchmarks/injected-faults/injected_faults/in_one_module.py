"""One fault for each phase of a step, in one module. Each is named as FAULT@MODULE@FACTOR, and some take @RANK."""

from __future__ import annotations

from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad, safe_set_full_fp32_param, safe_set_full_grad

from injected_faults.hooks import on_engine, on_model


@on_model
def wrong_loading(module: str, factor: str, model: Any, optimizer: Any) -> None:
    weight = model.get_submodule(module).weight
    with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
        weight.data.mul_(float(factor))


@on_engine
def wrong_forward(module: str, factor: str, rank: str, engine: Any) -> None:
    if engine.global_rank == int(rank):
        engine.module.get_submodule(module).register_forward_hook(lambda _, __, output: output * float(factor))


@on_engine
def wrong_backward(module: str, factor: str, rank: str, engine: Any) -> None:
    def scale_its_gradient(_: Any, __: Any, output: Any) -> None:
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient * float(factor))

    if engine.global_rank == int(rank):
        engine.module.get_submodule(module).register_forward_hook(scale_its_gradient)


@on_engine
def wrong_reduction(module: str, factor: str, engine: Any) -> None:
    weight = engine.module.get_submodule(module).weight
    backward = engine.backward

    def backward_and_scale(*arguments: Any, **options: Any) -> Any:
        loss = backward(*arguments, **options)
        if engine.is_gradient_accumulation_boundary():
            safe_set_full_grad(weight, safe_get_full_grad(weight) * float(factor))
        return loss

    engine.backward = backward_and_scale


@on_engine
def wrong_update(module: str, factor: str, engine: Any) -> None:
    weight = engine.module.get_submodule(module).weight
    take_step = engine._take_model_step

    def take_a_scaled_step(*arguments: Any, **options: Any) -> None:
        before = safe_get_full_fp32_param(weight).clone()
        take_step(*arguments, **options)
        scaled = torch.lerp(before, safe_get_full_fp32_param(weight), float(factor))
        safe_set_full_fp32_param(weight, scaled)
        with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
            weight.data.copy_(scaled)

    engine._take_model_step = take_a_scaled_step


@on_model
def wrong_save(module: str, factor: str, model: Any, optimizer: Any) -> None:
    save = model.save_pretrained

    def save_scaled(folder: Any, state_dict: Any = None, **options: Any) -> None:
        state = dict(state_dict or model.state_dict())
        state[f"{module}.weight"] = state[f"{module}.weight"] * float(factor)
        save(folder, state_dict=state, **options)

    model.save_pretrained = save_scaled
