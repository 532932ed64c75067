"""The reference: the same weights, batches and optimizer in one process of plain PyTorch.

In half precision it computes with half-precision weights and updates fp32 masters, or it uses autocast where the
cell does. Its repeat in higher precision computes in fp32 on those same weights, or for fp32 in fp64 throughout.
"""

from __future__ import annotations

import os
from typing import Any

import torch

from ...protocol.task_specs import TrainingSpec
from .. import objectives, rounding_noise
from ..context import Context
from ..inputs.rows import MicroBatch, Rows
from ..objectives import preference_loss, router_loss
from ..state.reader import StateReader
from . import optimizers, recipe
from .driver import AfterStep, Driver

_FP16_SCALE = 2.0**16
_REPEAT_THAT_STEPS_IDLE_EXPERTS = 3


class ReferenceDriver(Driver):
    """A plain training loop, which every cell is compared with."""

    def __init__(self, context: Context, spec: TrainingSpec, rows: Rows) -> None:
        super().__init__(context, spec, rows)
        os.environ["USE_HUB_KERNELS"] = "NO"  # on a GPU, transformers would replace layers with kernels that it fetches
        in_fp64 = spec.wider and spec.precision == "fp32"
        self._master_dtype = torch.float64 if in_fp64 else torch.float32
        self._weights_dtype = torch.float64 if in_fp64 else recipe.weights_dtype(spec)
        self._scale = _FP16_SCALE if spec.precision == "fp16" else 1.0
        self._router_loss = 0.0  # its part of the loss of the step that was last taken

    def start(self) -> None:
        self.model = self.wrapped = self._widen(self.load_model().to(self.context.device))
        if self.spec.noise_seed:
            rounding_noise.add_to_layers(self.model, self.spec.noise_seed)
        if self.spec.trl == "dpo":
            self._untrained = self.load_frozen()
        trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        self._masters = {
            weight: weight.detach().to(self._master_dtype, copy=True).requires_grad_() for weight in trained.values()
        }
        self._never_used = set(self._masters)  # the trainable parameters that have had no gradient
        self._named_masters = {name: self._masters[weight] for name, weight in trained.items()}
        self._optimizer = self.build_optimizer(self.model, self._masters)
        self._schedule = optimizers.build_schedule(self._optimizer, self.spec)
        self.observer.loaded(StateReader(self.model, self._optimizer, self._masters), world_size=1)

    def train(self, after_step: AfterStep, resume_at: int = 0) -> None:
        for step in range(1, self.spec.steps + 1):
            self.observer.step_begins()
            loss = self._accumulate(self.rows.training(step))
            if step == 1 and self._router_loss:
                self.context.recorder.write("facts", router_loss=self._router_loss)
            self._never_used -= {parameter for parameter in self._masters if parameter.grad is not None}
            if self.spec.row_order == _REPEAT_THAT_STEPS_IDLE_EXPERTS:
                self._give_idle_experts_a_zero_gradient()
            self.loop.twin_before_update(self._named_masters, self._optimizer, step)
            self.observer.before_update()
            applied = step not in self.spec.skipped_steps
            with torch.no_grad():
                self.observer.step_ends(step, loss, self._update() if applied else None, applied)
            after_step(step)
        unused = [name for name, weight in self.model.named_parameters() if weight in self._never_used]
        self.context.recorder.write("facts", unused=unused)

    def load_frozen(self) -> Any:
        return self._widen(recipe.load_base_model(self.spec).to(self.context.device).eval())

    def loss(self, model: Any, micro: MicroBatch) -> Any:
        """The objective's own loss, so that a fault in the model's loss code is not shared."""
        if self.spec.trl == "dpo":
            with self.autocast():
                return preference_loss.dpo(model, self._untrained, micro.inputs, self._master_dtype) * micro.weight
        router_losses = []

        def forward(**inputs: Any) -> Any:
            with self.autocast():
                outputs, term = router_loss.forward(model, inputs, self._master_dtype)
            if term is not None:
                router_losses.append(term)
            return outputs

        loss = objectives.of(self.spec.weights).reference_loss(forward, micro.inputs, self._master_dtype)
        for term in router_losses:
            loss = loss + term
            self._router_loss += term.item() * micro.weight / self.rows.accumulation
        return loss * micro.weight

    def _widen(self, model: Any) -> Any:
        if self.spec.wider:
            for _, parameter in StateReader(model, None).parameters():
                parameter.data = parameter.data.to(self._master_dtype)
            for buffer in filter(torch.is_floating_point, model.buffers()):
                buffer.data = buffer.data.to(self._master_dtype)
        return model

    def _accumulate(self, micro_batches: list[MicroBatch]) -> float:
        while True:
            self.model.zero_grad()
            total = self._router_loss = 0.0
            for micro in micro_batches:
                loss = self.loss(self.model, micro) / len(micro_batches)
                (loss * self._scale).backward()
                total += loss.item()
                self.context.recorder.alive()
            for parameter, master in self._masters.items():
                master.grad = None if parameter.grad is None else parameter.grad.to(self._master_dtype) / self._scale
            if self._scale == 1.0 or all(master.grad.isfinite().all() for master in self._used_masters()):
                return total
            self._scale /= 2  # an fp16 overflow of our own: take the same step again, since only a cell's are skipped

    def _give_idle_experts_a_zero_gradient(self) -> None:
        """ZeRO steps an expert that got no token, and torch passes it over. Both are right, so one repeat does each."""
        for name, weight in self.model.named_parameters():
            if "expert" in name and weight in self._masters and weight.grad is None:
                self._masters[weight].grad = torch.zeros_like(self._masters[weight])

    def _used_masters(self) -> list[Any]:
        return [master for master in self._masters.values() if master.grad is not None]

    def _update(self) -> float:
        norm = torch.nn.utils.clip_grad_norm_(self._used_masters(), self.spec.max_grad_norm or float("inf"))
        self._optimizer.step()
        self._schedule.step()
        for parameter, master in self._masters.items():
            parameter.copy_(master.to(self._weights_dtype))
        return float(norm)
