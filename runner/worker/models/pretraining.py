"""Trains a model with random weights briefly, so that a cell which fails to load them starts from a higher loss."""

from __future__ import annotations

from typing import Any

import torch

from ...protocol.task_specs import WeightsSpec
from ..context import Context
from ..inputs import format_search
from ..inputs.row_format import as_batch, setting
from ..objectives.base import Objective
from ..shrink.widths import HIDDEN_KEYS

_ROWS = 8  # in a batch
_PEAK_LR = 6e-3
_WIDEST_AT_PEAK_LR = 128  # a wider model would diverge, so its learning rate is lower in proportion


def train(model: Any, objective: Objective, spec: WeightsSpec, length: int, context: Context) -> None:
    """Takes the spec's steps on rows of that many tokens. The model is on the CPU before and after."""
    columns = format_search.example(objective, spec.steps * _ROWS, length, f"pretrain {spec.seed}")
    width = setting(model.config, *HIDDEN_KEYS) or _WIDEST_AT_PEAK_LR
    lr = _PEAK_LR * min(1.0, _WIDEST_AT_PEAK_LR / width)
    model.to(context.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 10, 1.1 - step / spec.steps))
    for start in range(0, spec.steps * _ROWS, _ROWS):
        rows = {name: column[start : start + _ROWS].to(context.device) for name, column in columns.items()}
        model(**as_batch(rows, torch.float32)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        context.recorder.alive()
    model.cpu()
