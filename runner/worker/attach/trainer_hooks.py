"""Follows the Trainer of transformers and its subclasses, and stops it as `max_steps` would."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import old_settings
from ..recording import effective_config
from .job import current
from .wrapping import replaces


def install(module: Any) -> None:
    """The updates themselves are seen by the hooks on DeepSpeed and on torch."""
    job = current()
    old_settings.give_to_trainer(job.request.old_settings)

    @replaces(module.Trainer, "train")
    def train(original: Callable[..., Any], trainer: Any, *arguments: Any, **options: Any) -> Any:
        job.note("trainer_settings", effective_config.of_trainer(trainer.args))
        own_step = vars(trainer).get("training_step")

        # What goes backward is scaled differently from version to version. What this returns is what Trainer logs.
        @replaces(trainer, "training_step")
        def training_step(original_step: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
            loss = original_step(*inputs, **named)
            job.add_loss(loss)
            return loss

        job.under_trainer = True
        try:
            result = original(trainer, *arguments, **options)
        finally:
            job.under_trainer = False
            del trainer.training_step
            if own_step:
                trainer.training_step = own_step
        job.finish()
        return result

    @replaces(module.CallbackHandler, "on_step_end")
    def on_step_end(original: Callable[..., Any], handler: Any, args: Any, *arguments: Any, **options: Any) -> Any:
        if job.under_trainer:
            job.end_step()
        control = original(handler, args, *arguments, **options)
        if job.under_trainer and job.is_at_its_last_step and not control.should_training_stop:
            control.should_training_stop = True
            control.should_log = True
            control.should_save = control.should_save or args.save_strategy == "steps"
        return control
