"""The raw DeepSpeed engine, driven as its tutorial shows."""

from __future__ import annotations

import copy
from collections.abc import Callable

import deepspeed
import torch
from transformers.integrations import HfDeepSpeedConfig

from .. import devices, versions
from ..context import Context
from ..inputs.rows import Rows
from ..protocol import Training
from ..signals.deepspeed_view import DeepSpeedView
from ..signals.watcher import Watcher
from . import recipe
from .driver import Driver


class Engine(Driver):
    def __init__(self, context: Context, spec: Training, rows: Rows) -> None:
        super().__init__(context, spec, rows)
        versions.adapt(context.device)
        versions.require_deepspeed_support(spec)
        deepspeed.init_distributed(devices.backend(context.device))
        # While this lives, `from_pretrained` loads a stage-3 model under `zero.Init`. transformers holds it weakly.
        self._integration = HfDeepSpeedConfig(copy.deepcopy(spec.ds_config))
        model = recipe.load_model(spec)
        optimizer = recipe.build_optimizer(model.named_parameters(), spec)
        self.engine, *_ = deepspeed.initialize(
            model=model,
            optimizer=optimizer,
            lr_scheduler=recipe.build_schedule(optimizer, spec),
            config=copy.deepcopy(spec.ds_config),
        )
        self.watcher = Watcher(context, spec, DeepSpeedView(self.engine, context.device))
        self.watcher.loaded(self.engine.dp_world_size)

    def train(self, after_step: Callable[[int], None]) -> None:
        for step in range(1, self.spec.steps + 1):
            micro_batches = self.rows.training(step)
            skipped_before = self.engine.skipped_steps
            self.watcher.step_begins()
            total = 0.0
            for micro in micro_batches:
                loss = self.engine(**micro.inputs).loss * micro.weight
                total += loss.item() / len(micro_batches)
                self.engine.backward(loss)
                if micro is micro_batches[-1]:
                    self.watcher.before_update()
                self.engine.step()
                self.context.recorder.alive()
            applied = self.engine.skipped_steps == skipped_before
            self.watcher.step_ends(step, total, self.engine.get_global_grad_norm(), applied)
            after_step(step)

    def evaluate(self) -> float:
        self.engine.eval()
        with torch.no_grad():
            losses = [self.engine(**micro.inputs).loss.item() * micro.weight for micro in self.rows.evaluation()]
        self.engine.train()
        return float(sum(losses) / len(losses))
