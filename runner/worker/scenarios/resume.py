"""Train unbroken, saving halfway. Then take the second half again, in fresh processes, from that checkpoint."""

from __future__ import annotations

from dataclasses import replace

import torch

from ...protocol.task_specs import TrainingSpec
from .. import drivers
from ..compat import deepspeed_api
from ..context import Context
from ..drivers import epochs, recipe
from ..inputs.rows import Rows
from .train import train_and_evaluate


def run(context: Context, spec: TrainingSpec, rows: Rows) -> None:
    """Phase 1 trains without a break. Phase 2 resumes."""
    if context.phase == 1:
        _train_and_save(context, spec, rows)
    else:
        _resume(context, spec, rows)


def _train_and_save(context: Context, spec: TrainingSpec, rows: Rows) -> None:
    def save_halfway(step: int) -> None:
        if step == epochs.break_step(spec):
            with context.recorder.doing("saving a checkpoint"):
                driver.save_checkpoint(step)

    driver = drivers.create(context, spec, rows)
    driver.start()
    train_and_evaluate(driver, save_halfway)
    driver.observer.before_resume()


def _resume(context: Context, spec: TrainingSpec, rows: Rows) -> None:
    with context.recorder.doing("resuming from a checkpoint"):
        if spec.resume_from == "universal":
            spec = _on_half_the_ranks(spec)
            rows = Rows(context, spec, recipe.media_dtype(spec))
        driver = drivers.create(context, spec, rows)
        if spec.resume_from == "universal":
            if context.rank == 0:
                deepspeed_api.make_universal(driver.checkpoint(epochs.break_step(spec)))
            torch.distributed.barrier()
        driver.start()
        driver.train(lambda step: None, resume_at=epochs.break_step(spec))


def _on_half_the_ranks(spec: TrainingSpec) -> TrainingSpec:
    """Each takes twice the rows, in larger micro-batches unless that could change the loss."""
    if not spec.keeps_micro_batches:
        return replace(spec, micro_batch=2 * spec.micro_batch)
    config = dict(spec.ds_config or {})
    config["gradient_accumulation_steps"] *= 2
    return replace(spec, ds_config=config)
