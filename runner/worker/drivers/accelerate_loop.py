"""accelerate's `accumulate` loop, over DeepSpeed, DDP or FSDP."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch
from accelerate import (
    Accelerator,
    DataLoaderConfiguration,
    DeepSpeedPlugin,
    FullyShardedDataParallelPlugin,
    PartialState,
)
from accelerate.utils import DistributedDataParallelKwargs, DummyOptim, DummyScheduler

from ...protocol.task_specs import TrainingSpec
from ..compat import support
from ..context import Context
from ..inputs.rows import MicroBatch, Rows
from . import epochs, loaders, optimizers, recipe, torch_state, zero
from .driver import AfterStep, Driver, unread


class AccelerateLoop(Driver):
    """A loop with `accelerator.accumulate`, as accelerate's examples write it."""

    def __init__(self, context: Context, spec: TrainingSpec, rows: Rows) -> None:
        super().__init__(context, spec, rows)
        self._on_deepspeed = spec.parallel == "zero"
        plugin = _deepspeed_plugin(zero.set_up(context, spec), spec, rows) if self._on_deepspeed else None
        if not context.placement.on_gpus:
            PartialState(cpu=True)  # `Accelerator(cpu=True)` would drop DeepSpeed, and with neither it is one process
        loader_options = {
            "use_seedable_sampler": spec.defaults == "recipe",
            "split_batches": spec.loop == "split_batches",
        }
        self._accelerator = Accelerator(
            deepspeed_plugin=plugin,
            fsdp_plugin=_fsdp_plugin(spec),
            gradient_accumulation_steps=rows.accumulation,
            mixed_precision="no" if spec.precision == "fp32" else spec.precision,
            dataloader_config=DataLoaderConfiguration(**loader_options),
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=recipe.has_unused(spec))],
        )

    def start(self) -> None:
        accelerator = self._accelerator
        spec = self.spec
        self.model = self.load_model()
        ds_config = spec.ds_config or {}
        if "optimizer" in ds_config:
            optimizer = DummyOptim([weight for weight in self.model.parameters() if weight.requires_grad])
        else:
            optimizer = self.build_optimizer(self.model)
        self._schedule = None
        schedulers_to_prepare = []
        if "optimizer" in ds_config or "scheduler" in ds_config:
            build = None if "scheduler" in ds_config else functools.partial(optimizers.build_schedule, spec=spec)
            schedulers_to_prepare.append(DummyScheduler(optimizer, lr_scheduler_callable=build))
        elif spec.defaults == "library":  # as accelerate's examples have it, it steps once for each process
            calls_a_step = 1 if spec.loop == "split_batches" else accelerator.num_processes
            schedulers_to_prepare.append(optimizers.build_schedule(optimizer, spec, calls_a_step))
        else:  # left unprepared: a prepared one would step once for each process
            self._schedule = optimizers.build_schedule(optimizer, spec)
            accelerator.register_for_checkpointing(self._schedule)
        loader = torch.utils.data.DataLoader(
            loaders.training_set(self.rows, spec),
            batch_size=spec.micro_batch * (accelerator.num_processes if spec.loop == "split_batches" else 1),
            shuffle=epochs.shuffles(spec),
            sampler=loaders.own_sampler(spec),
            collate_fn=self.rows.collate,
        )
        self.wrapped, self._optimizer, self._loader, *self._prepared_schedules = accelerator.prepare(
            self.model, optimizer, loader, *schedulers_to_prepare
        )
        if self._on_deepspeed:
            zero.observe(self.wrapped, self.observer, self.context, spec, accelerator.num_processes)
        else:
            state = torch_state.reader(self.model, self.wrapped, optimizer, spec, self.context.device)
            self.observer.loaded(state, accelerator.num_processes)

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
        state = accelerator.get_state_dict(self.wrapped)
        accelerator.unwrap_model(self.wrapped).save_pretrained(
            folder,
            is_main_process=accelerator.is_main_process,
            save_function=accelerator.save,
            state_dict=state,
        )
        accelerator.wait_for_everyone()

    def load_frozen(self) -> Any:
        return zero.load_frozen(self.context, self.spec)

    def _step(self, step: int, batches: Any) -> None:
        accelerator = self._accelerator
        total = 0.0
        norm = None
        self.observer.step_begins()
        micro_batches = self.rows.training(step)
        # accelerate divides each loss by the accumulation, however many micro-batches an epoch's last step has.
        factor = self.rows.accumulation / len(micro_batches)
        for planned in micro_batches:
            micro = MicroBatch(next(batches), 1.0 if epochs.shuffles(self.spec) else planned.weight)
            with accelerator.accumulate(self.wrapped):
                loss = self.training_loss(micro)
                total += unread(loss) / len(micro_batches)
                accelerator.backward(loss if factor == 1 else loss * factor)
                if accelerator.sync_gradients and not self._on_deepspeed:
                    self.observer.before_update()
                    norm = accelerator.clip_grad_norm_(self.wrapped.parameters(), self.spec.max_grad_norm or torch.inf)
                    norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
                self._optimizer.step()
                for schedule in self._prepared_schedules:
                    schedule.step()
                self._optimizer.zero_grad()
            self.context.recorder.alive()
        applied = not accelerator.optimizer_step_was_skipped
        if applied and self._schedule:
            self._schedule.step()
        self.observer.step_ends(
            step, total, self.wrapped.get_global_grad_norm() if self._on_deepspeed else norm, applied
        )


def _deepspeed_plugin(config: dict[str, Any], spec: TrainingSpec, rows: Rows) -> Any:
    stage = config["zero_optimization"]["stage"]
    if spec.loop != "plugin_arguments":
        return DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=stage == 3)
    return DeepSpeedPlugin(
        zero_stage=stage,
        gradient_accumulation_steps=rows.accumulation,
        gradient_clipping=spec.max_grad_norm,
        zero3_init_flag=stage == 3,
        zero3_save_16bit_model=True,
    )


def _fsdp_plugin(spec: TrainingSpec) -> Any:
    if spec.parallel not in ("fsdp", "fsdp2"):
        return None
    options: dict[str, Any] = {"use_orig_params": True}
    if spec.parallel == "fsdp2":
        support.require("accelerate.utils", "fsdp2_prepare_model", "FSDP2 through accelerate")
        options = {"fsdp_version": 2}
    if spec.scenario == "export":
        options["state_dict_type"] = "FULL_STATE_DICT"
    return FullyShardedDataParallelPlugin(auto_wrap_policy="transformer_based_wrap", **options)
