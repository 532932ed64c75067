"""Follows a loop over accelerate. The updates themselves are seen by the hooks on DeepSpeed and on torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .job import current
from .wrapping import replaces

_HALF_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


def install(module: Any) -> None:
    """Takes the loss before accelerate scales it, and the norm however it clips."""
    job = current()

    @replaces(module.Accelerator, "backward")
    def backward(original: Callable[..., Any], accelerator: Any, loss: Any, *arguments: Any, **options: Any) -> Any:
        if half := _HALF_PRECISIONS.get(accelerator.mixed_precision):  # which a compiled model would not show
            job.forward_passes.dtypes.add(half)
        with job.going_backward(loss, 1 / accelerator.gradient_accumulation_steps):
            return original(accelerator, loss, *arguments, **options)

    @replaces(module.Accelerator, "clip_grad_norm_")
    def clip_grad_norm(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        job.reported_norm = original(*arguments, **options)
        return job.reported_norm
