"""The transformers Trainer, over DeepSpeed, DDP or FSDP. It builds its own optimizer, and splits the data itself."""

from __future__ import annotations

import inspect
import re
from pathlib import Path
from typing import Any

import torch
import transformers

from ...protocol.task_specs import TrainingSpec
from ..context import Context
from ..errors import UnsupportedError
from ..inputs.rows import Rows
from ..loops.base import next_token_loss
from ..recording import effective_config
from . import epochs, loaders, optimizers, torch_state, trainer_arguments, zero
from .driver import AfterStep, Driver, unread

_PLAINLY_NOT_DECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)
_UNEVEN_EVAL_BATCH = 3  # so that accelerate must fill the last batch, and Trainer drop those rows again
_Base: Any = object  # it is mixed into Trainer or a subclass of that


class TransformersTrainer(Driver):
    """`Trainer.train()`, observed through a callback."""

    def __init__(self, context: Context, spec: TrainingSpec, rows: Rows) -> None:
        super().__init__(context, spec, rows)
        # Made before the model, since at stage 3 it is what makes `from_pretrained` load under `zero.Init`.
        self._arguments = trainer_arguments.build(self.arguments_class(), context, spec, rows)

    def arguments_class(self) -> Any:
        """The class of the trainer's arguments."""
        return transformers.TrainingArguments

    def make_trainer(self) -> Any:
        """Loads the model, and builds a trainer on it."""
        spec = self.spec
        dataset = loaders.training_set(self.rows, spec)
        if (
            spec.defaults == "library"
            and spec.loop == "plain"
            and not (spec.keeps_micro_batches or epochs.shuffles(spec))
        ):
            dataset = loaders.OneStepAnEpoch(dataset, spec.global_batch)
        options: dict[str, Any] = {}
        if spec.loop == "own_metrics":
            self._arguments.per_device_eval_batch_size = _UNEVEN_EVAL_BATCH
            options["compute_metrics"] = _own_metrics
        if spec.loop == "own_loss":
            if "compute_loss_func" not in inspect.signature(transformers.Trainer).parameters:
                raise UnsupportedError("this Trainer has no compute_loss_func")
            options["compute_loss_func"] = _own_loss
        return observed(transformers.Trainer, self)(
            model=self.load_model(),
            args=self._arguments,
            data_collator=self.rows.collate,
            train_dataset=dataset,
            eval_dataset=self.rows.evaluation_set(),
            **options,
        )

    def start(self) -> None:
        self._trainer = self.make_trainer()
        self.model = self.wrapped = self._trainer.model

    def train(self, after_step: AfterStep, resume_at: int = 0) -> None:
        self._trainer.add_callback(_ObserverCallback(self, self._trainer, after_step))
        self._trainer.train(resume_from_checkpoint=str(self.checkpoint(resume_at)) if resume_at else None)

    def evaluate(self) -> float:
        return float(self._trainer.evaluate()["eval_own_loss" if self.spec.loop == "own_metrics" else "eval_loss"])

    def save_checkpoint(self, step: int) -> None:
        self._trainer.control.should_save = True

    def save_model(self, folder: Path) -> None:
        self._trainer.save_model(str(folder))
        torch.distributed.barrier()

    def load_frozen(self) -> Any:
        return zero.load_frozen(self.context, self.spec)


def _own_loss(outputs: Any, labels: Any, num_items_in_batch: Any = None) -> Any:
    """As Trainer's documentation asks: the sum over this micro-batch, divided by the count that Trainer gives."""
    if num_items_in_batch is None:
        return next_token_loss(outputs.logits, labels)
    return next_token_loss(outputs.logits, labels, reduction="sum") / num_items_in_batch


def _own_metrics(prediction: Any) -> dict[str, float]:
    """The loss over all held-out rows, from the logits that Trainer has gathered. A row too many or too few shows."""
    outputs = prediction.predictions
    logits = outputs[0] if isinstance(outputs, tuple) else outputs
    return {"own_loss": next_token_loss(torch.as_tensor(logits), torch.as_tensor(prediction.label_ids)).item()}


def observed(trainer_class: type, driver: Driver) -> type:
    """A subclass that follows the recipe, and reports to the driver."""
    return type(trainer_class.__name__, (_Observed, trainer_class), {"_driver": driver})


class _Observed(_Base):  # type: ignore[misc]
    _driver: Driver
    step_loss = 0.0

    def _get_train_sampler(self, *arguments: Any, **options: Any) -> Any:
        spec = self._driver.spec
        if epochs.shuffles(spec) or isinstance(self.train_dataset, loaders.OneStepAnEpoch):
            return super()._get_train_sampler(*arguments, **options)
        return loaders.own_sampler(spec) or torch.utils.data.SequentialSampler(self.train_dataset)

    def create_optimizer(self, *arguments: Any, **options: Any) -> Any:
        if self._driver.spec.optimizer != "adamw" and self.optimizer is None:
            self.optimizer: Any = self._driver.build_optimizer(self.model)
        return super().create_optimizer(*arguments, **options)

    def get_decay_parameter_names(self, model: Any) -> list[str]:
        """Trainer's own choice is tested, except for a norm with an unusual name. Either choice is right for that."""
        chosen = set(super().get_decay_parameter_names(model))
        for path, module in model.named_modules():
            for name, _ in module.named_parameters(prefix=path, recurse=False):
                may_be_a_norm = not optimizers.decays(name) or "Norm" in type(module).__name__
                if may_be_a_norm and not _PLAINLY_NOT_DECAYED.search(name):
                    chosen = chosen | {name} if optimizers.decays(name) else chosen - {name}
        return list(chosen)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        spec = self._driver.spec
        if spec.schedule == "linear" or "lr_scheduler_type" in spec.trainer_options:
            return super().create_scheduler(num_training_steps, optimizer)
        if self.lr_scheduler is None:  # DeepSpeed has already built one if its config has an optimizer or a scheduler
            self.lr_scheduler: Any = optimizers.build_schedule(optimizer or self.optimizer, spec)
        return self.lr_scheduler

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        loss = super().training_step(*arguments, **options)
        self.step_loss += unread(loss)  # what Trainer logs, before some versions round it to four places
        if self.accelerator.sync_gradients and not self.is_deepspeed_enabled:
            self._driver.observer.before_update()
        self._driver.context.recorder.alive()
        return loss


class _ObserverCallback(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, driver: Driver, trainer: Any, after_step: AfterStep) -> None:
        self._driver = driver
        self._trainer = trainer
        self._after_step = after_step

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        driver = self._driver
        trainer = self._trainer
        driver.wrapped = trainer.model_wrapped
        if driver.context.rank == 0 and driver.context.phase == 1:
            driver.context.recorder.write("facts", trainer_settings=effective_config.of_trainer(args))
        if trainer.is_deepspeed_enabled:
            zero.observe(trainer.model_wrapped, driver.observer, driver.context, driver.spec, args.world_size)
        else:
            optimizer = trainer.optimizer.optimizer
            state = torch_state.reader(driver.model, driver.wrapped, optimizer, driver.spec, driver.context.device)
            driver.observer.loaded(state, args.world_size)

    def on_epoch_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if isinstance(self._trainer.train_dataset, loaders.OneStepAnEpoch):
            self._trainer.train_dataset.steps_done = state.global_step

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._trainer.step_loss = 0.0
        self._driver.observer.step_begins()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs:  # an evaluation, or the closing summary
            return
        applied = not self._trainer.accelerator.optimizer_step_was_skipped
        self._driver.observer.step_ends(state.global_step, self._trainer.step_loss, logs.get("grad_norm"), applied)
        self._driver.observer.loss("logged_loss", state.global_step, logs["loss"])
        self._after_step(state.global_step)
