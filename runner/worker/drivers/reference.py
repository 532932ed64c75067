"""The yardstick: the same weights, batches and optimizer in one process of plain PyTorch.

In half precision it computes with half-precision weights and updates fp32 masters, or it uses autocast where the
cell does. Its wider repeat computes in fp32 on those same weights, or for fp32 in fp64 throughout.
"""

from __future__ import annotations

from typing import Any

import torch

from ...protocol.task_specs import TrainingSpec
from ..context import Context
from ..inputs import layouts
from ..inputs.rows import MicroBatch, Rows
from ..state.reader import StateReader
from . import recipe
from .driver import AfterStep, Driver

_FP16_SCALE = 2.0**16


class ReferenceDriver(Driver):
    def __init__(self, context: Context, spec: TrainingSpec, rows: Rows) -> None:
        super().__init__(context, spec, rows)
        in_fp64 = spec.wider and spec.precision == "fp32"
        self._exact = torch.float64 if in_fp64 else torch.float32
        self._rounding = torch.float64 if in_fp64 else recipe.weights_dtype(spec)
        self._scale = _FP16_SCALE if spec.precision == "fp16" else 1.0

    def start(self) -> None:
        self.model = self.wrapped = self._widen(recipe.load_model(self.spec).to(self.context.device))
        named = {name: one for name, one in self.model.named_parameters() if one.requires_grad}
        self._masters = {one: one.detach().to(self._exact, copy=True).requires_grad_() for one in named.values()}
        self._never_used = set(self._masters)  # the trainable parameters that have had no gradient
        self._optimizer = recipe.build_optimizer([(name, self._masters[one]) for name, one in named.items()], self.spec)
        self._schedule = recipe.build_schedule(self._optimizer, self.spec)
        self.probes.loaded(StateReader(self.model, self._optimizer, self._masters), world_size=1)

    def train(self, after_step: AfterStep, resume_at: int = 0) -> None:
        for step in range(1, self.spec.steps + 1):
            self.probes.step_begins()
            loss = self._accumulate(self.rows.training(step))
            self._never_used -= {parameter for parameter in self._masters if parameter.grad is not None}
            self.probes.before_update()
            applied = step not in self.spec.skipped_steps
            with torch.no_grad():
                self.probes.step_ends(step, loss, self._update() if applied else None, applied)
            after_step(step)
        unused = [name for name, one in self.model.named_parameters() if one in self._never_used]
        self.context.recorder.write("facts", unused=unused)

    def load_frozen(self) -> Any:
        return self._widen(recipe.load_base_model(self.spec).to(self.context.device).eval())

    def loss(self, model: Any, micro: MicroBatch) -> Any:
        """From the logits, and from packed documents one by one, so that no fault in the model's code is shared."""
        inputs = layouts.unpacked(micro.inputs) if "position_ids" in micro.inputs else dict(micro.inputs)
        labels = inputs.pop("labels")
        with self.autocast():
            logits = model(**inputs).logits
        predicted, expected = logits[:, :-1].flatten(0, 1).to(self._exact), labels[:, 1:].flatten()
        return torch.nn.functional.cross_entropy(predicted, expected, ignore_index=layouts.IGNORED) * micro.weight

    def _widen(self, model: Any) -> Any:
        for _, parameter in StateReader(model, None).parameters() if self.spec.wider else []:
            parameter.data = parameter.data.to(self._exact)
        return model

    def _accumulate(self, micro_batches: list[MicroBatch]) -> float:
        while True:
            self.model.zero_grad()
            total = 0.0
            for micro in micro_batches:
                loss = self.loss(self.model, micro) / len(micro_batches)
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

    def _update(self) -> float:
        norm = torch.nn.utils.clip_grad_norm_(self._used_masters(), self.spec.max_grad_norm or float("inf"))
        self._optimizer.step()
        self._schedule.step()
        for parameter, master in self._masters.items():
            parameter.copy_(master.to(self._rounding))
        return float(norm)
