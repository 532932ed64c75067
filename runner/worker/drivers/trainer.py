"""The transformers Trainer, over DeepSpeed or DDP. It builds its own optimizer, and splits the data itself."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from ...protocol.task_specs import TrainingSpec
from ..compat import transformers_api
from ..context import Context
from ..inputs.rows import Rows
from ..state.reader import StateReader
from . import epochs, recipe, zero
from .driver import AfterStep, Driver, unread

_PLAINLY_NOT_DECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


class TransformersTrainer(Driver):
    """`Trainer.train()`, observed through a callback."""

    def __init__(self, context: Context, spec: TrainingSpec, rows: Rows) -> None:
        super().__init__(context, spec, rows)
        # Made before the model, since at stage 3 it is what makes `from_pretrained` load under `zero.Init`.
        self._arguments = transformers_api.training_arguments(
            optional={"average_tokens_across_devices": True},
            output_dir=str(context.scratch),
            deepspeed=zero.set_up(context, spec) if spec.parallel == "zero" else None,
            use_cpu=not context.placement.on_gpus,  # without it, each rank silently trains alone
            max_steps=spec.steps,
            per_device_train_batch_size=spec.micro_batch,
            per_device_eval_batch_size=spec.micro_batch,
            gradient_accumulation_steps=rows.accumulation,
            bf16=spec.precision == "bf16",
            fp16=spec.precision == "fp16",
            optim="adamw_torch",
            learning_rate=spec.lr,
            adam_beta1=spec.beta1,
            adam_beta2=spec.beta2,
            adam_epsilon=spec.eps,
            weight_decay=spec.weight_decay,
            max_grad_norm=spec.max_grad_norm,
            seed=spec.seed % 2**32,
            logging_steps=1,
            logging_nan_inf_filter=False,  # or a NaN is logged as 0
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            label_names=["labels"],
            remove_unused_columns=False,
            ddp_find_unused_parameters=recipe.facts(spec).get("has_unused", False),
            dataloader_pin_memory=context.placement.on_gpus,
        )
        if {"optimizer", "scheduler"} & {*(spec.ds_config or {})}:  # the user's values stand, whatever ours are
            integration = self._arguments.hf_deepspeed_config
            integration.mismatches = []
            integration.fill_match = integration.fill_only

    def start(self) -> None:
        self.model = self.wrapped = recipe.load_model(self.spec)
        self._trainer = _ObservedTrainer(
            self,
            model=self.model,
            args=self._arguments,
            data_collator=self.rows.collate,
            train_dataset=self.rows.training_set(epochs.steps_per_epoch(self.spec)),
            eval_dataset=self.rows.evaluation_set(),
        )

    def train(self, after_step: AfterStep, resume_at: int = 0) -> None:
        self._trainer.add_callback(_ObserverCallback(self, self._trainer, after_step))
        self._trainer.train(resume_from_checkpoint=str(self.checkpoint(resume_at)) if resume_at else None)

    def evaluate(self) -> float:
        return float(self._trainer.evaluate()["eval_loss"])

    def save_checkpoint(self, step: int) -> None:
        self._trainer.control.should_save = True

    def save_model(self, folder: Path) -> None:
        self._trainer.save_model(str(folder))
        torch.distributed.barrier()

    def load_frozen(self) -> Any:
        return zero.load_frozen(self.context, self.spec)


class _ObservedTrainer(Trainer):  # type: ignore[misc]
    def __init__(self, driver: Driver, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._driver = driver
        self.step_loss = 0.0

    def _get_train_sampler(self, *arguments: Any, **options: Any) -> Any:
        if epochs.shuffles(self._driver.spec):
            return super()._get_train_sampler(*arguments, **options)
        return torch.utils.data.SequentialSampler(self.train_dataset)

    def create_optimizer(self, *arguments: Any, **options: Any) -> Any:
        if self._driver.spec.optimizer != "adamw" and self.optimizer is None:
            self.optimizer: Any = recipe.build_optimizer(self.model.named_parameters(), self._driver.spec)
        return super().create_optimizer(*arguments, **options)

    def get_decay_parameter_names(self, model: Any) -> list[str]:
        """Trainer's own choice is tested, except for a norm with an unusual name. Either choice is right for that."""
        chosen = set(super().get_decay_parameter_names(model))
        for path, module in model.named_modules():
            for name, _ in module.named_parameters(prefix=path, recurse=False):
                may_be_a_norm = not recipe.decays(name) or "Norm" in type(module).__name__
                if may_be_a_norm and not _PLAINLY_NOT_DECAYED.search(name):
                    chosen = chosen | {name} if recipe.decays(name) else chosen - {name}
        return list(chosen)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        self.lr_scheduler = recipe.build_schedule(optimizer or self.optimizer, self._driver.spec)
        return self.lr_scheduler

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        loss = super().training_step(*arguments, **options)
        self.step_loss += unread(loss)  # what Trainer logs, before some versions round it to four places
        if self.accelerator.sync_gradients and not self.is_deepspeed_enabled:
            self._driver.observer.before_update()
        self._driver.context.recorder.alive()
        return loss


class _ObserverCallback(TrainerCallback):  # type: ignore[misc]
    def __init__(self, driver: Driver, trainer: _ObservedTrainer, after_step: AfterStep) -> None:
        self._driver = driver
        self._trainer = trainer
        self._after_step = after_step

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        driver = self._driver
        trainer = self._trainer
        driver.wrapped = trainer.model_wrapped
        if trainer.is_deepspeed_enabled:
            zero.observe(trainer.model_wrapped, driver.observer, driver.context, driver.spec, args.world_size)
        else:
            driver.observer.loaded(StateReader(driver.model, trainer.optimizer.optimizer), args.world_size)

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
