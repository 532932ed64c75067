"""The yardstick: the same weights, batches and optimizer in one process of plain PyTorch.

In half precision it computes with half-precision weights and updates fp32 masters, as mixed precision is defined.
Its wider repeat computes in fp32 on those rounded weights, or for fp32 in fp64 throughout.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..context import Context
from ..inputs.rows import IGNORED, MicroBatch, Rows
from ..protocol import Training
from ..signals.view import View
from ..signals.watcher import Watcher
from . import recipe
from .driver import Driver

_FP16_SCALE = 2.0**16


class Reference(Driver):
    def __init__(self, context: Context, spec: Training, rows: Rows) -> None:
        super().__init__(context, spec, rows)
        self._model = recipe.load_model(spec).to(context.device)
        self._rounding = recipe.DTYPES[spec.precision]
        self._exact = torch.float32
        if spec.wider and spec.precision == "fp32":
            self._rounding = self._exact = torch.float64
        if spec.wider:
            self._model.to(self._exact)
        self._masters = {
            parameter: parameter.detach().to(self._exact, copy=True).requires_grad_()
            for parameter in self._model.parameters()
            if parameter.requires_grad
        }
        named = [(name, self._masters[one]) for name, one in self._model.named_parameters() if one.requires_grad]
        self._optimizer = recipe.build_optimizer(named, spec)
        self._schedule = recipe.build_schedule(self._optimizer, spec)
        self._scale = _FP16_SCALE if spec.precision == "fp16" else 1.0
        self.watcher = Watcher(context, spec, View(self._model, self._optimizer, self._masters))
        self.watcher.loaded(world_size=1)

    def train(self, after_step: Callable[[int], None]) -> None:
        for step in range(1, self.spec.steps + 1):
            self.watcher.step_begins()
            loss = self._accumulate(self.rows.training(step))
            self.watcher.before_update()
            applied = step not in self.spec.skipped_steps
            self.watcher.step_ends(step, loss, self._update() if applied else None, applied)
            after_step(step)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def evaluate(self) -> float:
        self._model.eval()
        losses = [self._loss(micro).item() for micro in self.rows.evaluation()]
        self._model.train()
        return float(sum(losses) / len(losses))

    def _loss(self, micro: MicroBatch) -> Any:
        """From the logits, so that a fault in the model's own loss function is not shared."""
        inputs = dict(micro.inputs)
        labels = inputs.pop("labels")
        logits = self._model(**inputs).logits.to(self._exact)
        mean = torch.nn.functional.cross_entropy(
            logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), ignore_index=IGNORED
        )
        return mean * micro.weight

    def _accumulate(self, micro_batches: list[MicroBatch]) -> float:
        while True:
            self._model.zero_grad()
            total = 0.0
            for micro in micro_batches:
                loss = self._loss(micro) / len(micro_batches)
                (loss * self._scale).backward()
                total += loss.item()
                self.context.recorder.alive()
            for parameter, master in self._masters.items():
                master.grad = None if parameter.grad is None else parameter.grad.to(self._exact) / self._scale
            if self._scale == 1.0 or all(one.grad.isfinite().all() for one in self._used_masters()):
                return total
            self._scale /= 2  # an fp16 overflow of our own: take the same step again, since only a cell's are skipped

    def _used_masters(self) -> list[Any]:
        return [master for master in self._masters.values() if master.grad is not None]

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _update(self) -> float:
        norm = torch.nn.utils.clip_grad_norm_(self._used_masters(), self.spec.max_grad_norm or float("inf"))
        self._optimizer.step()
        self._schedule.step()
        for parameter, master in self._masters.items():
            parameter.copy_(master.to(self._rounding))
        return float(norm)
