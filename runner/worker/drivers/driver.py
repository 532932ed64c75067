"""What a scenario can ask of any driver."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ...protocol.task_specs import TrainingSpec
from ..compat import support
from ..context import Context
from ..inputs.rows import MicroBatch, Rows
from ..probes.probe_runner import ProbeRunner
from ..probes.step_timer import StepTimer
from . import recipe

AfterStep = Callable[[int], None]


class Driver(ABC):
    """Building one joins the process group and does what a script does before it loads a model."""

    model: Any  # the transformers or peft model, without the wrappers that distribute it
    wrapped: Any  # what a forward pass is called on

    def __init__(self, context: Context, spec: TrainingSpec, rows: Rows) -> None:
        self.context, self.spec, self.rows = context, spec, rows
        self.probes = (StepTimer if spec.timed_steps else ProbeRunner)(context, spec)
        support.require_of_transformers(spec, rows.packed and spec.driver != "reference")

    @abstractmethod
    def start(self) -> None:
        """Loads the model, and sets up its optimizer."""

    @abstractmethod
    def train(self, after_step: AfterStep, resume_at: int = 0) -> None:
        """Takes every step, or those after the checkpoint of `resume_at`, and reports each to the watcher."""

    def save_checkpoint(self, step: int) -> None:
        """Into `checkpoint(step)`. Call it from `after_step`."""
        raise NotImplementedError

    def save_model(self, folder: Path) -> None:
        """For `from_pretrained`, once training is over."""
        raise NotImplementedError

    def checkpoint(self, step: int) -> Path:
        return self.context.scratch / f"checkpoint-{step}"

    def load_frozen(self) -> Any:
        """A second model that only runs forward."""
        raise NotImplementedError

    def loss(self, model: Any, micro: MicroBatch) -> Any:
        with self.autocast():
            return model(**micro.inputs).loss * micro.weight

    def mean_loss(self, model: Any, micro_batches: list[MicroBatch]) -> float:
        with torch.no_grad():
            return float(sum(self.loss(model, micro).item() for micro in micro_batches) / len(micro_batches))

    def evaluate(self) -> float:
        """This rank's loss on its share of the held-out rows."""
        with self.evaluating():
            return self.mean_loss(self.wrapped, self.rows.evaluation())

    def generate(self, prompts: Any, **options: Any) -> Any:
        with self.evaluating(), self.autocast():
            return self.model.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), **options)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self.wrapped.eval()
        yield
        self.wrapped.train()

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if not self.spec.autocast or self.spec.wider:
            return contextlib.nullcontext()
        cast: contextlib.AbstractContextManager[Any] = torch.autocast(
            self.context.device, recipe.DTYPES[self.spec.precision]
        )
        return cast
