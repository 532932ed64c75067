"""The raw DeepSpeed engine, in the three ways that its documentation shows."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import deepspeed
import torch
from transformers.integrations import HfDeepSpeedConfig

from ...protocol.task_specs import TrainingSpec
from ..compat import deepspeed_api, support
from ..context import Context
from ..errors import UnsupportedError
from ..inputs.rows import MicroBatch, Rows
from . import recipe, zero
from .driver import AfterStep, Driver, unread


class Engine(Driver):
    """The script calls `engine.backward()` and `engine.step()` for every micro-batch."""

    def __init__(self, context: Context, spec: TrainingSpec, rows: Rows) -> None:
        super().__init__(context, spec, rows)
        self._config = zero.set_up(context, spec)
        # While this lives, `from_pretrained` loads a stage-3 model under `zero.Init`. transformers holds it weakly.
        # AutoTP must split whole weights.
        self._integration = HfDeepSpeedConfig(self._config) if spec.parallel == "zero" else None

    def start(self) -> None:
        self.model = recipe.load_model(self.spec)
        if self.spec.parallel == "autotp":
            tp_model_init = support.require("deepspeed", "tp_model_init", "training with AutoTP")
            self.model = tp_model_init(self.model, self.context.world_size, recipe.weights_dtype(self.spec))
        arguments: dict[str, Any] = {}
        if "optimizer" in self._config:
            arguments["model_parameters"] = [weight for weight in self.model.parameters() if weight.requires_grad]
        else:
            arguments["optimizer"] = recipe.build_optimizer(self.model.named_parameters(), self.spec)
        if "scheduler" not in self._config:
            schedule = functools.partial(recipe.build_schedule, spec=self.spec)
            arguments["lr_scheduler"] = schedule(arguments["optimizer"]) if "optimizer" in arguments else schedule
        self.wrapped, *_ = deepspeed.initialize(model=self.model, config=self._config, **arguments)
        world_size = self.wrapped.dp_world_size * self.wrapped.mp_world_size
        zero.observe(self.wrapped, self.observer, self.context, self.spec, world_size)

    def train(self, after_step: AfterStep, resume_at: int = 0) -> None:
        engine = self.wrapped
        if resume_at:
            engine.load_checkpoint(str(self.checkpoint(resume_at)))
        for step in range(resume_at + 1, self.spec.steps + 1):
            micro_batches = self.rows.training(step)
            skipped_before = engine.skipped_steps
            self.observer.step_begins()
            total = 0.0
            for micro in micro_batches:
                total += self.run_micro_batch(micro, last=micro is micro_batches[-1]) / len(micro_batches)
                self.context.recorder.alive()
            self.observer.step_ends(step, total, engine.get_global_grad_norm(), engine.skipped_steps == skipped_before)
            after_step(step)

    def run_micro_batch(self, micro: MicroBatch, last: bool) -> Any:
        """Runs one micro-batch forward and backward, and returns its loss. `last` ends the step's accumulation."""
        loss = self.loss(self.wrapped, micro)
        value = unread(loss)
        self.wrapped.backward(loss)
        self.wrapped.step()
        return value

    def save_checkpoint(self, step: int) -> None:
        self.wrapped.save_checkpoint(str(self.checkpoint(step)))

    def save_model(self, folder: Path) -> None:
        sharded = self.wrapped.zero_optimization_stage() == 3
        state = self.wrapped._zero3_consolidated_16bit_state_dict() if sharded else self.model.state_dict()
        if self.context.rank == 0:
            self.model.save_pretrained(folder, state_dict=state)
        torch.distributed.barrier()

    def load_frozen(self) -> Any:
        return zero.load_frozen(self.context, self.spec)


class AutogradEngine(Engine):
    """The script calls `loss.backward()` itself."""

    def start(self) -> None:
        super().start()
        if getattr(self.wrapped, "_support_torch_style_backward", None) is False:
            raise UnsupportedError("DeepSpeed says that it does not support loss.backward() in this configuration")

    def run_micro_batch(self, micro: MicroBatch, last: bool) -> Any:
        loss = self.loss(self.wrapped, micro)
        deepspeed_api.scaled_for_backward(self.wrapped, loss).backward()
        self.wrapped.step()
        return unread(loss)


class ManualEngine(Engine):
    """The script says where accumulation ends, and steps only there."""

    def run_micro_batch(self, micro: MicroBatch, last: bool) -> Any:
        self.wrapped.set_gradient_accumulation_boundary(last)
        loss = self.loss(self.wrapped, micro)
        value = unread(loss)
        self.wrapped.backward(loss)
        if last:
            self.wrapped.step()
        return value
