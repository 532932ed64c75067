"""Situations that the tests stage: loud failures, faults outside DeepSpeed, and what this CPU cannot do alone."""

from __future__ import annotations

import ctypes
import functools
import os
import signal
import time
from pathlib import Path
from typing import Any

import deepspeed
import torch

from injected_faults.hooks import at_import, on_engine, on_loss, step_of


@on_loss
def one_rank_fails_by_stage(engine: Any, loss: Any) -> Any:
    """The last rank raises at stage 1, hangs at 2, dies at 3 and aborts with hpZ. At stage 0 it prints 2 GiB."""
    if (engine.global_rank, step_of(engine)) == (engine.world_size - 1, 3):
        stage = engine.zero_optimization_stage()
        for _ in range(2048 * (stage == 0)):
            os.write(1, b"flood" + b" " * (2**20 - 6) + b"\n")
        if stage == 1:
            raise RuntimeError(f"planted <b>crash</b> | in `backward` with {os.environ.get('HF_TOKEN')}")
        if stage == 2:
            time.sleep(3600)
        if stage == 3 and engine.zero_hpz_partition_size() > 1:
            ctypes.CDLL("libstdc++.so.6")._ZSt20__throw_length_errorPKc(b"planted in C++")
        if stage == 3:
            ctypes.string_at(0)
    return loss


@on_loss
def wrong_only_the_first_time(engine: Any, loss: Any) -> Any:
    return loss * 2 if _is_first(engine) else loss


@on_loss
def killed_from_outside_the_first_time(engine: Any, loss: Any) -> Any:
    if engine.global_rank == 1 and step_of(engine) == 3 and _is_first(engine):
        os.kill(os.getpid(), signal.SIGKILL)
    return loss


@on_engine
def norm_no_longer_reported(engine: Any) -> None:
    engine.get_global_grad_norm = lambda: None


@on_loss
def gradient_readers_changed(engine: Any, loss: Any) -> Any:
    """No fault of training. With hpZ a shard reads as all ones. Without, nothing can be read whole after step 1."""
    if engine.zero_hpz_partition_size() > 1:
        deepspeed.utils.safe_get_local_grad = lambda parameter: torch.ones(parameter.ds_tensor.ds_numel)
    elif step_of(engine) > 1:
        engine.optimizer.get_fp32_grad_for_param = None
        for parameter in engine.module.parameters():
            parameter.get_full_hp_grad = None
    return loss


@on_engine
def master_readers_changed(engine: Any) -> None:
    """No fault either. At stage 1 only the public reader finds the masters. At stage 2 it serves each tensor once."""
    for parameter in engine.module.parameters():
        if engine.zero_optimization_stage() == 2:
            parameter.get_full_hp_param = [parameter.get_full_hp_param()].pop
        elif (mapping := getattr(parameter, "_hp_mapping", None)) is not None:
            mapping.get_hp_fragment = lambda key, real=mapping.hp_fragment: real
            mapping.hp_fragment = None if engine.global_rank else torch.zeros_like(mapping.hp_fragment)


@at_import
def model_code_changed() -> None:
    from transformers.models.llama.modeling_llama import LlamaMLP

    forward = LlamaMLP.forward
    LlamaMLP.forward = lambda self, hidden: forward(self, hidden) * 1.1


@at_import
def checkpoint_loaded_onto_the_meta_device() -> None:
    """As transformers' main branch did under ZeRO-3 in April 2025. No release has it."""
    from transformers import modeling_utils

    load = modeling_utils._load_state_dict_into_zero3_model
    modeling_utils._load_state_dict_into_zero3_model = lambda model, state, *rest, **options: load(
        model, {name: tensor.to("meta") for name, tensor in state.items()}, *rest, **options
    )


@at_import
def logits_left_sharded_in_generation() -> None:
    """After the fault that tensor parallelism had on transformers' main branch in August 2025. No release has it."""
    from transformers import GenerationMixin

    generate = GenerationMixin.generate

    def own_part(head: Any, inputs: Any, logits: Any) -> Any:
        return logits.chunk(torch.distributed.get_world_size(), -1)[torch.distributed.get_rank()]

    def generate_from_one_part(model: Any, **options: Any) -> Any:
        if not any(hasattr(parameter, "full_tensor") for parameter in model.parameters()):
            return generate(model, **options)
        with model.lm_head.register_forward_hook(own_part):
            return generate(model, **options)

    GenerationMixin.generate = generate_from_one_part


@at_import
def bf16_support_lost() -> None:
    deepspeed.get_accelerator().is_bf16_supported = lambda: False


@at_import
def fp16_allowed() -> None:
    """No fault. torch can emulate fp16 on any CPU, but DeepSpeed accepts it only on those that have it natively."""
    deepspeed.get_accelerator().is_fp16_supported = lambda: True


@at_import
def loss_scale_starts_too_high() -> None:
    """No fault either: it makes the first fp16 steps overflow, as they do in larger models."""
    initialize = deepspeed.initialize

    def with_high_scale(**arguments: Any) -> Any:
        arguments["config"]["fp16"] |= {"initial_scale_power": 20, "hysteresis": 1}
        return initialize(**arguments)

    deepspeed.initialize = with_high_scale


def _is_first(engine: Any) -> bool:
    """Whether this is the first engine of its rank to ask, by a marker in the folder INJECTED_FAULT_STATE."""
    if not hasattr(engine, "is_first"):
        marker = Path(os.environ["INJECTED_FAULT_STATE"], f"rank-{engine.global_rank}")
        engine.is_first = not marker.exists()
        marker.touch()
    return bool(engine.is_first)


@on_engine
def reduction_waits_for_no_other_stream(engine: Any) -> None:
    """A race at stages 1 and 2 with overlap_comm, on a GPU: gradients may be reduced before they are written."""
    stream = engine.optimizer.reduction_stream
    stream.wait_stream = stream.wait_event = lambda other: None


@on_engine
def optimizer_state_not_loaded(engine: Any) -> None:
    load = engine.load_checkpoint

    def load_and_lose_the_momentum(*arguments: Any, **options: Any) -> Any:
        loaded = load(*arguments, **options)
        for state in engine.optimizer.optimizer.state.values():
            state["exp_avg"].zero_()
        return loaded

    engine.load_checkpoint = load_and_lose_the_momentum


@at_import
def trainer_smooths_labels_by_default() -> None:
    from transformers import TrainingArguments

    initialise = TrainingArguments.__init__
    TrainingArguments.__init__ = functools.wraps(initialise)(
        lambda arguments, **given: initialise(arguments, **{"label_smoothing_factor": 0.1, **given})
    )
