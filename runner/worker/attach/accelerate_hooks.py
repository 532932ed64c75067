"""Follows a loop over accelerate. The updates themselves are seen by the hooks on DeepSpeed and on torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .job import current
from .wrapping import replaces


def install(module: Any) -> None:
    """Takes the loss before accelerate scales it, and the norm however it clips."""
    job = current()

    @replaces(module.Accelerator, "backward")
    def backward(original: Callable[..., Any], accelerator: Any, loss: Any, *arguments: Any, **options: Any) -> Any:
        with job.going_backward(loss, 1 / accelerator.gradient_accumulation_steps):
            return original(accelerator, loss, *arguments, **options)

    @replaces(module.Accelerator, "clip_grad_norm_")
    def clip_grad_norm(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        job.reported_norm = original(*arguments, **options)
        return job.reported_norm
