"""What a scenario can ask of any driver."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ...protocol.task_specs import TrainingSpec
from ..compat import support
from ..context import Context
from ..inputs.rows import MicroBatch, Rows
from ..probes.base import ProbeConfig
from ..recording.module_observer import ModuleObserver
from ..recording.observer import TrainingObserver
from ..recording.probe_runner import ProbeRunner
from ..recording.production_observer import ProductionObserver
from ..recording.step_profiler import StepProfiler
from ..recording.step_timer import StepTimer
from . import loop_patterns, optimizers, recipe

AfterStep = Callable[[int], None]


class Driver(ABC):
    """One way of writing a training loop.

    Creating one joins the process group, and does what a script does before it loads a model. It raises
    `UnsupportedError` if the stack cannot run the cell, and so may `start`.
    """

    model: Any  # the transformers or peft model, without the wrappers that distribute it
    wrapped: Any  # what a forward pass is called on

    def __init__(self, context: Context, spec: TrainingSpec, rows: Rows) -> None:
        self.context = context
        self.spec = spec
        self.rows = rows
        self.observer = _observer(context, spec)
        self.loop = loop_patterns.create(spec)
        support.require_of_transformers(spec, rows.packed and spec.driver != "reference")

    @abstractmethod
    def start(self) -> None:
        """Loads the model, and sets up its optimizer."""

    @abstractmethod
    def train(self, after_step: AfterStep, resume_at: int = 0) -> None:
        """Takes every step, or those after the checkpoint of `resume_at`, and reports each to `observer`."""

    def save_checkpoint(self, step: int) -> None:
        """Saves the training state into `checkpoint(step)`. Call it from `after_step`."""
        raise NotImplementedError

    def save_model(self, folder: Path) -> None:
        """Saves the model for `from_pretrained`, once training is over."""
        raise NotImplementedError

    def checkpoint(self, step: int) -> Path:
        """The folder of that step's checkpoint."""
        return self.context.scratch / f"checkpoint-{step}"

    def load_frozen(self) -> Any:
        """Loads a second model, which only runs forward."""
        raise NotImplementedError

    def load_model(self, **options: Any) -> Any:
        """The model ready to train, with the loop's changes. `options` go to `from_pretrained`."""
        model = recipe.load_model(self.spec, **options)
        self.loop.change_model(model)
        return model

    def build_optimizer(self, model: Any, masters: Mapping[Any, Any] | None = None) -> Any:
        """The optimizer of the model's parameters, or of their `masters`, in the loop's groups."""
        return optimizers.build(model, self.spec, self.loop, masters)

    def training_loss(self, micro: MicroBatch) -> Any:
        """The weighted loss of one micro-batch, computed in the loop's way."""
        with self.autocast():
            return self.loop.loss(self.wrapped, micro.inputs) * micro.weight

    def loss(self, model: Any, micro: MicroBatch) -> Any:
        """The weighted loss of one micro-batch."""
        with self.autocast():
            return model(**micro.inputs).loss * micro.weight

    def mean_loss(self, model: Any, micro_batches: list[MicroBatch]) -> float:
        """The loss over several micro-batches, without gradients."""
        with torch.no_grad():
            return float(sum(self.loss(model, micro).item() for micro in micro_batches) / len(micro_batches))

    def evaluate(self) -> float:
        """This rank's loss on its share of the held-out rows."""
        with self.evaluating():
            return self.mean_loss(self.wrapped, self.rows.evaluation())

    def generate(self, prompts: Any, **options: Any) -> Any:
        """Calls the model's `generate` with those options."""
        with self.evaluating(), self.autocast():
            return self.model.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), **options)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Puts the model in evaluation mode for the block."""
        self.wrapped.eval()
        yield
        self.wrapped.train()

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """The autocast that the cell asks for, if any."""
        if not self.spec.autocast or self.spec.wider:
            return contextlib.nullcontext()
        cast: contextlib.AbstractContextManager[Any] = torch.autocast(
            self.context.device, recipe.DTYPES[self.spec.precision]
        )
        return cast


def unread(loss: Any) -> Any:
    """A copy of a loss to add up and report. It stays on the device, so that the host need not wait for it."""
    return loss.detach().to(torch.float64, copy=True)


def _observer(context: Context, spec: TrainingSpec) -> TrainingObserver:
    if spec.timed_steps:
        return (StepProfiler if spec.profiled else StepTimer)(context, spec.steps, spec.timed_steps)
    if spec.traced_steps:
        return ModuleObserver(context, spec.traced_steps, spec.last_step, spec.traced_noise)
    if spec.run_as == "production":
        return ProductionObserver(context, ProbeConfig(spec.steps))
    measures_costs = context.phase == 1 and spec.driver != "reference"
    return ProbeRunner(context, ProbeConfig(spec.steps, spec.probes, spec.steps if measures_costs else 0))
