"""Prepares a model that has weights: links its files, or saves a copy that suits its task."""

from __future__ import annotations

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from ...protocol.input_facts import FACTS_FILE
from ...protocol.task_specs import WeightsSpec
from ..compat import transformers_api
from ..errors import unusable_if_it_fails
from ..inputs import format_search
from ..objectives import choice
from ..objectives.base import Objective
from ..shrink import small_model
from . import checkpoint, configs, description, traits

# Files whose names begin so are not linked. A generation config could turn greedy decoding off.
_NOT_THE_MODEL = (".", "optimizer", "scheduler", "rng_state", "generation_config")
_OF_THE_WEIGHTS = ("config.json", "model", "pytorch_model")  # which a copy replaces
_LENGTH = 16  # of the rows that a small model like it is tried on


def prepare(spec: WeightsSpec, source: Path, folder: Path) -> dict[str, Any]:
    """Fills the folder, and returns its facts. Raises `UnusableError` for a model that the cells cannot train."""
    with unusable_if_it_fails("its config.json cannot be read"):
        configs.require_known_type(json.loads((source / "config.json").read_bytes()))
        config = configs.load(source)
    if spec.for_a_command:
        _link(source, folder, _NOT_THE_MODEL)
        return description.of_model(_as_it_was_saved(config))

    task, objective_class = choice.choose(config, spec.task)
    needs_a_copy = objective_class.configure_and_tell(config) or not choice.has_the_head_for(config, task)
    auto_class = objective_class.auto_class(config.model_type)
    with unusable_if_it_fails("transformers cannot build it"), torch.device("meta"):
        model = auto_class.from_config(copy.deepcopy(config))
    objective, facts = _try_out(model, config, objective_class)
    if needs_a_copy:
        _save_a_copy(auto_class, config, source, folder, spec.seed)
    _link(source, folder, _NOT_THE_MODEL + (_OF_THE_WEIGHTS if needs_a_copy else ()))
    facts |= description.of_model(model) | description.of_training(model, config, task, objective)
    return facts | {"is_linked": not needs_a_copy}


def _as_it_was_saved(config: Any) -> Any:
    """On the meta device. A command may train any model, for any task."""
    saved_as = getattr(transformers, next(iter(config.architectures or []), ""), None)
    of_its_own_code = [name for name in getattr(config, "auto_map", {}) if name.startswith("AutoModel")]
    with unusable_if_it_fails("transformers cannot build it"), torch.device("meta"):
        if saved_as:
            return saved_as(config)
        return getattr(transformers, min(of_its_own_code, default="AutoModel")).from_config(
            config, trust_remote_code=False
        )


def _try_out(model: Any, config: Any, objective_class: type[Objective]) -> tuple[Objective, dict[str, Any]]:
    """Where a model may take several formats of row, a narrow one that takes the same inputs shows which."""
    formats = list(objective_class.row_formats(model))
    if len(formats) == 1 and not formats[0].media:
        return objective_class(formats[0]), {}
    narrow = small_model.build(small_model.config_like(config, objective_class, ranks=1, seq_len=None), objective_class)
    objective = objective_class(format_search.find(narrow, objective_class, _LENGTH))
    traits.require_repeatable(narrow, objective, _LENGTH)
    return objective, {"has_unused": traits.has_unused_parameters(narrow, objective, _LENGTH)}


def _save_a_copy(auto_class: Any, config: Any, source: Path, folder: Path, seed: int) -> None:
    """A new head is random, so it is drawn once, and not by each cell."""
    torch.manual_seed(seed)
    with unusable_if_it_fails("transformers cannot load it"):
        model = auto_class.from_pretrained(source, config=config, **transformers_api.dtype_argument("auto"))
    checkpoint.save(model, folder)


def _link(source: Path, folder: Path, left_out: tuple[str, ...]) -> None:
    """Real weights are too large to copy into each run."""
    for path in source.iterdir():
        is_wanted = path.is_file() and path.name != FACTS_FILE and not path.name.startswith(left_out)
        if is_wanted and not (folder / path.name).exists():  # its own code is already copied
            (folder / path.name).symlink_to(path)
