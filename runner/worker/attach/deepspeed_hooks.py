"""Follows a DeepSpeed engine, whoever has built it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .. import old_settings
from .job import current
from .torch_hooks import Updates
from .wrapping import replaces

_SPLIT_MODEL = (
    "Its ranks hold different parts of the model. The loss covers all of them, and the tensors are a sample of each."
)


def install(module: Any) -> None:
    """Wraps the class of every engine."""
    job = current()
    engine_class = module.DeepSpeedEngine
    old_settings.give_to_deepspeed(job.request.old_settings)

    @replaces(engine_class, "backward")
    def backward(original: Callable[..., Any], engine: Any, loss: Any, *arguments: Any, **options: Any) -> Any:
        with job.going_backward(loss, 1 / engine.gradient_accumulation_steps()):
            return original(engine, loss, *arguments, **options)

    # `step` would not do: a pipeline engine never calls it, and it may still have to reduce the gradients.
    @replaces(engine_class, "_take_model_step")
    def take_model_step(original: Callable[..., Any], engine: Any, *arguments: Any, **options: Any) -> Any:
        is_followed = job.is_followed(engine)
        if is_followed:
            job.before_update(functools.partial(_find_training, engine))
        skipped_before = engine.skipped_steps
        with Updates.inside_an_engine():
            result = original(engine, *arguments, **options)
        if is_followed:
            job.reported_norm = engine.get_global_grad_norm()
            job.after_update(applied=engine.skipped_steps == skipped_before)
        return result

    @replaces(engine_class, "destroy")
    def destroy(original: Callable[..., Any], engine: Any) -> Any:
        if job.follows(engine):
            job.finish()
        return original(engine)


def _find_training(engine: Any, context: Any) -> Any:
    from ..state.partition_reader import checked_reader  # it needs the whole of DeepSpeed to be imported
    from .recording import Training

    if engine.mp_world_size > 1 or engine.has_moe_layers:
        context.recorder.write("facts", model_is_split=_SPLIT_MODEL)
    offloads = {"optimizer": engine.zero_offload_optimizer(), "param": engine.zero_offload_param()}
    stage = int(engine.zero_optimization_stage())
    parallel = {
        "engine": "DeepSpeed",
        "zero_stage": stage,
        "offload": [part for part, section in offloads.items() if section and section.device in ("cpu", "nvme")],
        "hpz": int(engine.zero_hpz_partition_size()) if stage == 3 else 1,
    }
    return Training(checked_reader(engine, context), parallel, engine)
