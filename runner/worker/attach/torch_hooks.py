"""Follows a loop in plain PyTorch, which is also what Trainer, accelerate and FSDP run when DeepSpeed is off."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..compat import patches
from .job import ObservedJob, current
from .wrapping import replaces


def install(_: Any) -> None:
    """Seeds the process, and wraps what every training loop calls."""
    job = current()
    _watch_forward_passes(job)
    if job.request.traced_steps:
        from ..recording import module_hooks  # only now, since every process of every command comes here

        module_hooks.install()
    _watch_backward_passes(job)
    _watch_updates(job)
    _seed(job.request.seed + int(os.environ.get("RANK", 0)))

    @replaces(torch, "save")
    def save(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        saved = original(*arguments, **options)
        job.note_saved(arguments[1] if len(arguments) > 1 else options.get("f"))
        return saved

    if not torch.distributed.is_available():
        return

    @replaces(torch.distributed, "destroy_process_group")
    def destroy_process_group(original: Callable[..., Any], group: Any = None) -> Any:
        if group is None or group is torch.distributed.group.WORLD:
            job.finish()
        return original(group)

    if os.environ.get("DS_ACCELERATOR") == "cpu" and not job.request.timed_steps:
        patches.use_one_gloo_thread()


class Updates:
    """Tells the job of each update. An optimizer that steps inside another's step, or an engine's, is not its own."""

    depth = 0
    count = 0

    @classmethod
    @contextlib.contextmanager
    def inside_an_engine(cls) -> Iterator[None]:
        """Within it, the engine reports the update itself."""
        cls.depth += 1
        try:
            yield
        finally:
            cls.depth -= 1


def _seed(seed: int) -> None:
    """A script that seeds itself does so later. Each rank gets its own seed, as it would by chance."""
    seed %= 2**32
    random.seed(seed)
    torch.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)


def _watch_forward_passes(job: ObservedJob) -> None:
    """torch's own hooks for all modules are not given the keyword arguments, which hold most batches."""
    original = torch.nn.Module.__call__
    is_compiling = torch.compiler.is_compiling

    def call(module: Any, /, *arguments: Any, **options: Any) -> Any:
        if is_compiling():
            return original(module, *arguments, **options)
        return job.forward_passes.call(original, module, arguments, options)

    torch.nn.Module.__call__ = call


def _watch_backward_passes(job: ObservedJob) -> None:
    scales: list[Any] = []  # by which fp16 has multiplied the losses that have not gone backward yet

    @replaces(torch.autograd, "backward")
    def backward(original: Callable[..., Any], tensors: Any, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(tensors, *arguments, **options)
        with job.going_backward(tensors, 1 / scales[-1] if scales else 1.0):
            scales.clear()
            return original(tensors, *arguments, **options)

    @replaces(torch.amp.GradScaler, "scale")
    def scale(original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if scaler.is_enabled():
            scales.append(scaler._get_scale_async().clone())
        return scaled


def _watch_updates(job: ObservedJob) -> None:
    def read_gradients(optimizer: Any) -> None:
        if job.is_followed(optimizer):
            job.before_update(functools.partial(_find_training, optimizer))

    def before_step(optimizer: Any, arguments: Any, options: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        Updates.depth += 1
        if Updates.depth > 1:
            return None
        closure = arguments[1] if len(arguments) > 1 else options.get("closure")
        if not callable(closure):
            read_gradients(optimizer)
            return None

        def closure_then_read() -> Any:  # Lightning runs the whole forward and backward pass in it
            loss = closure()
            read_gradients(optimizer)
            return loss

        if len(arguments) > 1:
            return (optimizer, closure_then_read, *arguments[2:]), options
        return arguments, options | {"closure": closure_then_read}

    def after_step(optimizer: Any, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        Updates.depth -= 1
        if Updates.depth == 0 and job.is_followed(optimizer):
            Updates.count += 1
            job.after_update(applied=not getattr(optimizer, "found_inf", False))  # as a fused optimizer is told

    hooks = sys.modules["torch.optim.optimizer"]
    hooks.register_optimizer_step_pre_hook(before_step)
    hooks.register_optimizer_step_post_hook(after_step)

    @replaces(torch.amp.GradScaler, "step")
    def scaler_step(original: Callable[..., Any], scaler: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        updates = Updates.count
        result = original(scaler, optimizer, *arguments, **options)
        if Updates.count == updates and Updates.depth == 0 and job.is_followed(optimizer):
            read_gradients(optimizer)
            job.after_update(applied=False)
        return result

    @replaces(torch.nn.utils, "clip_grad_norm_")
    def clip_grad_norm(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        job.reported_norm = original(*arguments, **options)
        return job.reported_norm


def _find_training(optimizer: Any, context: Any) -> Any:
    from . import torch_models  # it imports the probes

    return torch_models.find_training(optimizer, context)
