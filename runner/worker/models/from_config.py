"""Prepares a model that has only a config: builds it, whole or shrunk, trains it briefly and saves it."""

from __future__ import annotations

import copy
import json
from pathlib import Path
from typing import Any

import torch

from ...protocol.model_tasks import TAKE_MEDIA
from ...protocol.task_specs import WeightsSpec
from ..context import Context
from ..errors import unusable_if_it_fails
from ..inputs import format_search
from ..objectives import choice
from ..objectives.base import Objective
from ..shrink import default_configs, small_model
from . import checkpoint, configs, description, pretraining, randomness, traits

_LENGTH = 64  # of the rows that it is tried and pretrained on


def prepare(spec: WeightsSpec, folder: Path, context: Context) -> dict[str, Any]:
    """Fills the folder, and returns its facts. Raises `UnusableError` for a model that the cells cannot train."""
    config = configs.from_keys(default_configs.completed(spec.config) if spec.shrink else spec.config)
    task, objective_class = choice.choose(config, spec.task)
    was_changed = objective_class.configure_and_tell(config)
    torch.manual_seed(spec.seed)
    if spec.shrink:
        length = min(spec.seq_len, _LENGTH)
        config = small_model.config_like(config, objective_class, spec.ranks, spec.seq_len)
        model = small_model.build(config, objective_class)
    else:
        length = _LENGTH
        model = _build_whole(config, objective_class)
        if task in TAKE_MEDIA:
            small_model.replace_zero_weights(model)

    objective = objective_class(format_search.find(model, objective_class, length))
    traits.require_repeatable(model, objective, length)
    with unusable_if_it_fails("it does not train in plain PyTorch"):
        pretraining.train(model, objective, spec, length, context)
    with unusable_if_it_fails("transformers cannot save it"):
        checkpoint.save(model, folder)
    if not spec.shrink and not was_changed:
        # What transformers saves is spelt for its own version, and older ones misread it. The plain keys suit all.
        plain = {**spec.config, "architectures": [type(model).__name__]}
        (folder / "config.json").write_text(json.dumps(plain, indent=1), encoding="utf-8")
    elif not objective_class.suits(model.config):  # it is the text part of a model, and loads only as such
        config.save_pretrained(folder)
    checkpoint.require_loadable(model, objective_class.auto_class(config.model_type), folder)

    facts = description.of_model(model) | description.of_training(model, config, task, objective)
    facts["has_unused"] = traits.has_unused_parameters(model, objective, length)
    if spec.shrink:
        facts["can_pack"] = traits.keeps_packed_documents_apart(model, objective, length)
    return facts


def _build_whole(config: Any, objective_class: type[Objective]) -> Any:
    config = copy.deepcopy(config)
    randomness.turn_off_in_config(config)
    with unusable_if_it_fails("transformers cannot build it", "Mend the model's file."):
        model = objective_class.auto_class(config.model_type).from_config(config)
    randomness.turn_off_in_model(model)
    return model.float().train()
