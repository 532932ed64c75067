"""Makes a model's results the same however a batch is split among ranks."""

from __future__ import annotations

from typing import Any

import torch

from ...protocol import model_loading
from ..inputs.row_format import configs_within


def turn_off_in_config(config: Any) -> None:
    """Two ways of splitting a batch would not draw the same dropout masks."""
    for section in configs_within(config):
        for key, value in list(vars(section).items()):
            if model_loading.DROPOUT_KEYS.search(key) and isinstance(value, float) and value:
                setattr(section, key, 0.0)


def turn_off_in_model(model: Any) -> None:
    """Some dropout has no setting. Batch norm's running statistics are frozen, since each rank's would differ."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        elif isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.momentum = 0.0
