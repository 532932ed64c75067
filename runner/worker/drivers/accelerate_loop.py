"""accelerate's `accumulate` loop, over DeepSpeed or DDP."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DataLoaderConfiguration, DeepSpeedPlugin, PartialState
from accelerate.utils import DistributedDataParallelKwargs, DummyOptim, DummyScheduler

from ...protocol.task_specs import TrainingSpec
from ..context import Context
from ..inputs.rows import MicroBatch, Rows
from ..state.reader import StateReader
from . import epochs, recipe, zero
from .driver import AfterStep, Driver, unread


class AccelerateLoop(Driver):
    """A loop with `accelerator.accumulate`, as accelerate's examples write it."""

    def __init__(self, context: Context, spec: TrainingSpec, rows: Rows) -> None:
        super().__init__(context, spec, rows)
        self._on_deepspeed = spec.parallel == "zero"
        plugin = None
        if self._on_deepspeed:
            config = zero.set_up(context, spec)
            plugin = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=config["zero_optimization"]["stage"] == 3)
        if not context.placement.on_gpus:
            PartialState(cpu=True)  # `Accelerator(cpu=True)` would drop DeepSpeed, and with neither it is one process
        has_unused = recipe.facts(spec).get("has_unused", False)
        self._accelerator = Accelerator(
            deepspeed_plugin=plugin,
            gradient_accumulation_steps=rows.accumulation,
            mixed_precision="no" if spec.precision == "fp32" else spec.precision,
            dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True),
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=has_unused)],
        )

    def start(self) -> None:
        accelerator = self._accelerator
        spec = self.spec
        self.model = recipe.load_model(spec)
        ds_config = spec.ds_config or {}
        if "optimizer" in ds_config:
            optimizer = DummyOptim([weight for weight in self.model.parameters() if weight.requires_grad])
        else:
            optimizer = recipe.build_optimizer(self.model.named_parameters(), spec)
        self._schedule = None
        schedulers_to_prepare = []
        if "optimizer" in ds_config or "scheduler" in ds_config:
            build = None if "scheduler" in ds_config else functools.partial(recipe.build_schedule, spec=spec)
            schedulers_to_prepare.append(DummyScheduler(optimizer, lr_scheduler_callable=build))
        else:  # left unprepared: a prepared one would step once for each process
            self._schedule = recipe.build_schedule(optimizer, spec)
            accelerator.register_for_checkpointing(self._schedule)
        dataset = self.rows.training_set(epochs.steps_per_epoch(spec))
        loader = torch.utils.data.DataLoader(
            dataset, batch_size=spec.micro_batch, shuffle=epochs.shuffles(spec), collate_fn=self.rows.collate
        )
        self.wrapped, self._optimizer, self._loader, *_ = accelerator.prepare(
            self.model, optimizer, loader, *schedulers_to_prepare
        )
        if self._on_deepspeed:
            zero.observe(self.wrapped, self.observer, self.context, spec, accelerator.num_processes)
        else:
            self.observer.loaded(StateReader(self.model, optimizer), accelerator.num_processes)

    def train(self, after_step: AfterStep, resume_at: int = 0) -> None:
        accelerator = self._accelerator
        step = resume_at
        if resume_at:
            accelerator.load_state(str(self.checkpoint(resume_at)))
        while step < self.spec.steps:
            epoch, done = divmod(step, epochs.steps_per_epoch(self.spec))
            self._loader.set_epoch(epoch)
            skipped = done * self.rows.accumulation
            batches = iter(accelerator.skip_first_batches(self._loader, skipped) if skipped else self._loader)
            for _ in range(min(epochs.steps_per_epoch(self.spec) - done, self.spec.steps - step)):
                step += 1
                self._step(step, batches)
                after_step(step)
            next(batches, None)  # the loader ends its epoch only when it is run out

    def save_checkpoint(self, step: int) -> None:
        self._accelerator.save_state(str(self.checkpoint(step)))

    def save_model(self, folder: Path) -> None:
        accelerator = self._accelerator
        accelerator.unwrap_model(self.wrapped).save_pretrained(
            folder,
            is_main_process=accelerator.is_main_process,
            save_function=accelerator.save,
            state_dict=accelerator.get_state_dict(self.wrapped),
        )
        accelerator.wait_for_everyone()

    def load_frozen(self) -> Any:
        return zero.load_frozen(self.context, self.spec)

    def _step(self, step: int, batches: Any) -> None:
        accelerator = self._accelerator
        total = 0.0
        norm = None
        self.observer.step_begins()
        for planned in self.rows.training(step):
            micro = MicroBatch(next(batches), 1.0 if epochs.shuffles(self.spec) else planned.weight)
            with accelerator.accumulate(self.wrapped):
                loss = self.loss(self.wrapped, micro)
                total += unread(loss) / self.rows.accumulation
                accelerator.backward(loss)
                if accelerator.sync_gradients and not self._on_deepspeed:
                    self.observer.before_update()
                    norm = accelerator.clip_grad_norm_(self.wrapped.parameters(), self.spec.max_grad_norm or torch.inf)
                self._optimizer.step()
                self._optimizer.zero_grad()
            self.context.recorder.alive()
        applied = not accelerator.optimizer_step_was_skipped
        if applied and self._schedule:
            self._schedule.step()
        self.observer.step_ends(
            step, total, self.wrapped.get_global_grad_norm() if self._on_deepspeed else norm, applied
        )
