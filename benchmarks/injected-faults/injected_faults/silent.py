"""Faults that raise nothing. Those in the optimizer leave its visible settings as they should be."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import deepspeed
import torch

from injected_faults.hooks import after_step, around_update, on_engine, on_inputs, on_loss, on_model, step_of

_memory: dict[Any, Any] = {}


@on_loss
def gradients_doubled(engine: Any, loss: Any) -> Any:
    return loss * 2


@on_loss
def gradients_divided_by_accumulation_twice(engine: Any, loss: Any) -> Any:
    return loss / engine.gradient_accumulation_steps()


@on_loss
def one_micro_batch_dropped(engine: Any, loss: Any) -> Any:
    first = _next_micro_batch(engine) == 0
    return loss * 0 if first and engine.global_rank == 0 else loss


@on_loss
def one_rank_left_out_of_the_average(engine: Any, loss: Any) -> Any:
    return loss * 0 if engine.global_rank == 1 else loss


@on_loss
def one_rank_weighted_10_percent_high(engine: Any, loss: Any) -> Any:
    return loss * 1.1 if engine.global_rank == 1 else loss


@on_loss
def gradients_20_percent_high_at_one_late_step(engine: Any, loss: Any) -> Any:
    return loss * 1.2 if step_of(engine) == 11 else loss


@on_loss
def nan_gradient_on_one_rank_at_one_step(engine: Any, loss: Any) -> Any:
    return loss * float("nan") if (engine.global_rank, step_of(engine)) == (1, 9) else loss


@on_inputs
def one_batch_repeated(engine: Any, inputs: dict[str, Any]) -> None:
    micro = _next_micro_batch(engine)
    if step_of(engine) == 7:
        _memory[micro] = {name: tensor.clone() for name, tensor in inputs.items()}
    elif step_of(engine) == 8:
        inputs.update(_memory[micro])


@on_inputs
def every_rank_gets_the_same_rows(engine: Any, inputs: dict[str, Any]) -> None:
    for tensor in inputs.values():
        torch.distributed.broadcast(tensor, 0)


@on_inputs
def last_label_of_each_row_ignored(engine: Any, inputs: dict[str, Any]) -> None:
    inputs["labels"][:, -1] = -100


@around_update
def learning_rate_5_percent_high(engine: Any, optimizer: Any) -> Iterator[None]:
    with _setting(optimizer, "lr", lambda lr: lr * 1.05):
        yield


@around_update
def weight_decay_lost(engine: Any, optimizer: Any) -> Iterator[None]:
    with _setting(optimizer, "weight_decay", lambda _: 0.0):
        yield


@around_update
def weight_decay_on_norm_layers(engine: Any, optimizer: Any) -> Iterator[None]:
    with _setting(optimizer, "weight_decay", lambda decay: decay or 0.1):
        yield


@around_update
def beta2_0_999_for_0_95(engine: Any, optimizer: Any) -> Iterator[None]:
    with _setting(optimizer, "betas", lambda betas: (betas[0], 0.999)):
        yield


@around_update
def beta1_0_85_for_0_9(engine: Any, optimizer: Any) -> Iterator[None]:
    with _setting(optimizer, "betas", lambda betas: (0.85, betas[1])):
        yield


@around_update
def epsilon_1e_6_for_1e_8(engine: Any, optimizer: Any) -> Iterator[None]:
    with _setting(optimizer, "eps", lambda _: 1e-6):
        yield


@around_update
def one_late_update_lost(engine: Any, optimizer: Any) -> Iterator[None]:
    with _setting(optimizer, "lr", lambda lr: 0.0 if step_of(engine) == 12 else lr):
        yield


@around_update
def optimizer_state_in_bf16(engine: Any, optimizer: Any) -> Iterator[None]:
    yield
    for state in optimizer.state.values():
        for key in {"exp_avg", "exp_avg_sq"} & set(state):
            state[key].copy_(state[key].bfloat16())


@around_update
def master_weights_in_bf16(engine: Any, optimizer: Any) -> Iterator[None]:
    yield
    for master in _masters(optimizer):
        master.data.copy_(master.data.bfloat16())


@around_update
def momentum_lost_at_one_step(engine: Any, optimizer: Any) -> Iterator[None]:
    for master in _masters(optimizer) if step_of(engine) == 7 else []:
        optimizer.state[master]["exp_avg"].zero_()
    yield


@around_update
def gradients_not_cleared(engine: Any, optimizer: Any) -> Iterator[None]:
    for master in _masters(optimizer):
        _memory[master] = master.grad.add_(_memory.get(master, 0)).clone()
    yield


@around_update
def gradients_rounded_to_8_bits(engine: Any, optimizer: Any) -> Iterator[None]:
    for master in _masters(optimizer):
        master.grad.copy_(_to_8_bits(master.grad))
    yield


@around_update
def end_of_one_shard_never_updated(engine: Any, optimizer: Any) -> Iterator[None]:
    tails = [master.data[-256:] for master in _masters(optimizer) if engine.global_rank == 0 and len(master) > 4096]
    before = [tail.clone() for tail in tails]
    yield
    for tail, old in zip(tails, before, strict=True):
        tail.copy_(old)


@on_engine
def clipping_lost(engine: Any) -> None:
    engine.optimizer.clip_grad = 0.0


@on_engine
def schedule_one_step_ahead(engine: Any) -> None:
    if engine.lr_scheduler:
        engine.lr_scheduler.step()
        return
    handler = sys.modules["transformers.trainer_callback"].CallbackHandler  # Trainer keeps the schedule itself
    begin = handler.on_train_begin

    def begin_ahead(self: Any, *arguments: Any) -> Any:
        self.lr_scheduler.step()
        return begin(self, *arguments)

    handler.on_train_begin = begin_ahead


@on_engine
def reported_norm_is_squared(engine: Any) -> None:
    reported = engine.get_global_grad_norm
    engine.get_global_grad_norm = lambda: reported() ** 2


@after_step
def weights_stale_by_one_step(engine: Any) -> None:
    for parameter in engine.module.parameters():
        live = _local(parameter)
        previous, _memory[parameter] = _memory.get(parameter, live), live.clone()
        live.copy_(previous)


@after_step
def one_replica_drifts(engine: Any) -> None:
    if engine.global_rank == 1:
        _local(engine.module.model.layers[0].self_attn.q_proj.weight).mul_(1.02)


@on_model
def one_norm_layer_frozen(model: Any, optimizer: Any) -> None:
    model.model.layers[1].input_layernorm.weight.register_hook(torch.zeros_like)


@on_model
def tie_broken(model: Any, optimizer: Any) -> None:
    shared = model.get_input_embeddings().weight
    with _whole(shared):
        own = torch.nn.Parameter(shared.detach().clone())
    if hasattr(shared, "ds_id"):
        shared.convert_to_zero_parameters([own])
    model.get_output_embeddings().weight = own
    optimizer.param_groups[0]["params"].append(own)


@on_model
def one_tensor_not_loaded(model: Any, optimizer: Any) -> None:
    weight = model.model.layers[0].post_attention_layernorm.weight
    with _whole(weight):
        weight.data.fill_(1.0)


@on_model
def weights_loaded_through_8_bits(model: Any, optimizer: Any) -> None:
    for weight in model.parameters():
        with _whole(weight):
            weight.data.copy_(_to_8_bits(weight.data))


@on_model
def dropout_left_on(model: Any, optimizer: Any) -> None:
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.05


@contextlib.contextmanager
def _setting(optimizer: Any, key: str, change: Callable[[Any], Any]) -> Iterator[None]:
    shown = [group[key] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group[key] = change(group[key])
    yield
    for group, value in zip(optimizer.param_groups, shown, strict=True):
        group[key] = value


def _next_micro_batch(engine: Any) -> int:
    """Its number within the step, from 0. Under accelerate, the engine's own count is of whole steps."""
    key = ("micro-batches", step_of(engine))
    _memory[key] = _memory.get(key, -1) + 1
    return int(_memory[key])


def _masters(optimizer: Any) -> list[Any]:
    return [master for group in optimizer.param_groups for master in group["params"] if master.grad is not None]


def _local(parameter: Any) -> Any:
    return getattr(parameter, "ds_tensor", parameter).data


def _whole(parameter: Any) -> Any:
    return deepspeed.zero.GatheredParameters([parameter], modifier_rank=0)


def _to_8_bits(tensor: Any) -> Any:
    unit = tensor.float().abs().max().clamp(min=1e-30) / 127
    return (tensor.float() / unit).round() * unit
