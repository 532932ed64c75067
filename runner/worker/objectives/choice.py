"""Chooses a model's objective, from the task that the user named or from the model's config."""

from __future__ import annotations

from typing import Any

from ...protocol.model_tasks import TASKS
from ..compat import transformers_api
from ..errors import UnusableError
from . import find
from .base import Objective

# Where a task has several objectives, the first that suits the model is taken.
_OBJECTIVES = {
    "causal_lm": ("decoder_lm", "causal_lm"),
    "seq2seq": ("seq2seq", "audio_text"),
    "speech_to_text": ("ctc", "speech_to_text", "audio_text"),
}


def choose(config: Any, task: str) -> tuple[str, type[Objective]]:
    """The task, with `auto` resolved, and its objective. Raises `UnusableError` if there is none."""
    possible = _possible(config)
    if not possible:
        raise UnusableError(
            f"transformers has no class that trains a {config.model_type} model for a task of the built-in cells. "
            "Qualify it with a script that makes or loads the model itself, as command=."
        )
    others = f"Use matrix.task={' or '.join(possible)}"
    if task == "auto":
        architectures = getattr(config, "architectures", None) or []
        task = _task_of_architecture(config, architectures, possible)
        if not task:
            raise UnusableError(
                f"the built-in cells have no task for a {architectures[0]}. {others}, which gives it a new head, or "
                "qualify it with a script that makes or loads the model itself, as command=."
            )
    if task not in possible:
        raise UnusableError(f"transformers has no {task} class for a {config.model_type} model. {others}.")
    return task, possible[task]


def has_the_head_for(config: Any, task: str) -> bool:
    """Whether a checkpoint with this config was saved from a model for that task."""
    return _task_of_architecture(config, getattr(config, "architectures", None) or [], _possible(config)) == task


def _possible(config: Any) -> dict[str, type[Objective]]:
    """By task, the objective that the model would be trained with."""
    possible = {}
    for task in TASKS:
        objectives = [find(name) for name in _OBJECTIVES.get(task, (task,))]
        if suited := next((objective for objective in objectives if objective.suits(config)), None):
            possible[task] = suited
    return possible


def _task_of_architecture(config: Any, architectures: list[str], possible: dict[str, type[Objective]]) -> str:
    """With no architecture, it is the task that trains the most of the model."""
    if not architectures:
        is_a_decoder = getattr(config, "is_decoder", False) and "causal_lm" in possible
        return "causal_lm" if is_a_decoder and transformers_api.is_an_encoder(config) else next(iter(possible))
    for task, objective in possible.items():
        for auto_class in objective.auto_classes:
            if set(architectures) & set(transformers_api.class_names(auto_class, config.model_type)):
                return task
    # Checkpoints keep the names that classes had when they were saved.
    for task, endings in (("causal_lm", ("ForCausalLM", "LMHeadModel")), ("seq2seq", ("WithLMHeadModel",))):
        if architectures[0].endswith(endings) and task in possible:
            return task
    return ""
