"""The raw DeepSpeed engine, in the three ways that its documentation shows."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import deepspeed
import torch
from transformers.integrations import HfDeepSpeedConfig

from ...protocol.loops import LOOPS
from ...protocol.task_specs import TrainingSpec
from ..compat import deepspeed_api, support
from ..context import Context
from ..errors import UnsupportedError
from ..inputs.rows import MicroBatch, Rows
from . import loaders, optimizers, recipe, zero
from .driver import AfterStep, Driver, unread


class Engine(Driver):
    """The script calls `engine.backward()` and `engine.step()` for every micro-batch.

    As `engine_manual` it says where accumulation ends, and steps only there.
    """

    def __init__(self, context: Context, spec: TrainingSpec, rows: Rows) -> None:
        super().__init__(context, spec, rows)
        self._config = zero.set_up(context, spec)
        # While this lives, `from_pretrained` loads a stage-3 model under `zero.Init`. transformers holds it weakly.
        # AutoTP, the pipeline and the experts' layers must start from whole weights.
        self._integration = HfDeepSpeedConfig(self._config) if spec.parallel in ("zero", "ulysses") else None

    def start(self) -> None:
        self.loop.make_engine = self.make_engine
        self.loop.folder = self.context.scratch
        self.wrapped = self.make_engine()
        self.model = self.wrapped.module
        self.observe()

    def make_engine(self) -> Any:
        """Loads the model, and builds an engine on it."""
        model = self.load_model()
        if self.spec.parallel == "autotp":
            tp_model_init = support.require("deepspeed", "tp_model_init", "training with AutoTP")
            model = tp_model_init(model, self.context.world_size, recipe.weights_dtype(self.spec))
        engine = self.initialize(model)
        self.loop.change_engine(engine)
        return engine

    def initialize(self, model: Any, **arguments: Any) -> Any:
        """`deepspeed.initialize`, with the optimizer and the schedule that the config does not have."""
        if "optimizer" in self._config:
            arguments.pop("optimizer", None)
            arguments["model_parameters"] = [weight for weight in model.parameters() if weight.requires_grad]
        elif "optimizer" not in arguments:
            arguments["optimizer"] = self.build_optimizer(model)
        if "scheduler" not in self._config:
            schedule = functools.partial(optimizers.build_schedule, spec=self.spec)
            is_built = isinstance(arguments.get("optimizer"), torch.optim.Optimizer)
            arguments["lr_scheduler"] = schedule(arguments["optimizer"]) if is_built else schedule
        engine, *_ = deepspeed.initialize(model=model, config=self._config, **arguments)
        return engine

    def observe(self) -> None:
        """Tells the observer that the engine is loaded."""
        world_size = self.wrapped.dp_world_size * self.wrapped.mp_world_size
        zero.observe(self.wrapped, self.observer, self.context, self.spec, world_size)

    def train(self, after_step: AfterStep, resume_at: int = 0) -> None:
        if resume_at:
            self.wrapped.load_checkpoint(str(self.checkpoint(resume_at)))
        steps = range(resume_at + 1, self.spec.steps + 1)
        for step, micro_batches in zip(steps, self.batches_of(steps), strict=True):
            engine = self.wrapped
            skipped_before = engine.skipped_steps
            self.observer.step_begins()
            total = self.take_step(step, micro_batches)
            self.observer.step_ends(step, total, engine.get_global_grad_norm(), engine.skipped_steps == skipped_before)
            self.wrapped = self.loop.after_step(engine, step)
            if self.wrapped is not engine:
                self.model = self.wrapped.module
                zero.observe_in_place_of_the_last(self.wrapped, self.observer, self.context, self.spec)
            after_step(step)

    def batches_of(self, steps: range) -> Iterator[list[MicroBatch]]:
        """This rank's micro-batches for each of the steps."""
        if self.spec.loop == "deepspeed_loader":
            return loaders.through_deepspeed(self.wrapped, self.rows, steps)
        return map(self.rows.training, steps)

    def take_step(self, step: int, planned: list[MicroBatch]) -> Any:
        """Runs the micro-batches and the update, and returns this rank's mean loss."""
        engine = self.wrapped
        micro_batches = [MicroBatch(*batch) for batch in self.loop.micro_batches(engine, step, [*planned])]
        # The engine divides each loss by the accumulation of its config, however many micro-batches there are.
        factor = engine.gradient_accumulation_steps() / len(micro_batches)
        engine_counts = self._config.get("managed_gradient_accumulation", True)
        marks_the_last = engine_counts and (self.spec.driver == "engine_manual" or LOOPS[self.spec.loop].marks_the_last)
        total = 0.0
        with self.loop.around_step(engine):
            for number, micro in enumerate(micro_batches, start=1):
                last = number == len(micro_batches)
                if marks_the_last:
                    engine.set_gradient_accumulation_boundary(last)
                with self.loop.around_micro_batch(engine, last):
                    loss = self.training_loss(micro)
                    total += unread(loss) / len(micro_batches)
                    self.backward(loss if factor == 1 else loss * factor)
                if engine_counts and not marks_the_last and not last:
                    engine.step()
                self.context.recorder.alive()
        self.loop.before_update(engine, step)
        engine.step()
        return total

    def backward(self, loss: Any) -> None:
        """Computes the gradients of one micro-batch."""
        self.loop.backward(self.wrapped, loss)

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

    def backward(self, loss: Any) -> None:
        deepspeed_api.scaled_for_backward(self.wrapped, loss).backward()
