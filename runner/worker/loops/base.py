"""The places at which a training loop can depart from the plain one."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

WeightedBatch = tuple[dict[str, Any], float]  # a micro-batch's inputs, and the factor of its loss
CHANGE_AFTER = 2  # the step after which a loop does what it does only once


class NotInThisReleaseError(Exception):
    """The library lacks what the loop calls."""


class WrongValueError(Exception):
    """The library has returned a wrong value. That counts as its crash, where any other error of ours does not."""


class Loop:
    """The plain loop. Every rank calls each method, in the order in which they stand here.

    The reference of a loop that changes the result calls `change_model`, `change_groups` and `twin_before_update`.
    """

    make_engine: Callable[[], Any]  # loads the model afresh, and builds an engine on it
    folder: Path  # for files, shared by the ranks

    def change_model(self, model: Any) -> None:
        """The model is loaded, and has no optimizer yet."""

    def change_groups(self, groups: list[dict[str, Any]], lr: float) -> list[dict[str, Any]]:
        """Returns the optimizer's parameter groups."""
        return groups

    def change_engine(self, engine: Any) -> None:
        """The engine has been built."""

    def micro_batches(self, engine: Any, step: int, planned: list[WeightedBatch]) -> list[WeightedBatch]:
        """Returns those of a step. The mean of their weighted losses must be that of the planned ones."""
        return planned

    def around_step(self, engine: Any) -> contextlib.AbstractContextManager[Any]:
        """The context of all the forward and backward passes of a step."""
        return contextlib.nullcontext()

    def around_micro_batch(self, engine: Any, last: bool) -> contextlib.AbstractContextManager[Any]:
        """The context of one forward and backward pass. `last` ends the step's accumulation."""
        return contextlib.nullcontext()

    def loss(self, wrapped: Any, inputs: dict[str, Any]) -> Any:
        """The mean loss of a micro-batch in training."""
        return wrapped(**inputs).loss

    def backward(self, engine: Any, loss: Any) -> None:
        """Computes the gradients of one micro-batch."""
        engine.backward(loss)

    def before_update(self, engine: Any, step: int) -> None:
        """The step's gradients are complete."""

    def twin_before_update(self, masters: dict[str, Any], optimizer: Any, step: int) -> None:
        """The same in plain PyTorch, given each master weight by name."""

    def after_step(self, engine: Any, step: int) -> Any:
        """Returns the engine that takes the next step."""
        return engine


def needed(owner: Any, name: str) -> Any:
    """An attribute that only some releases have."""
    if not hasattr(owner, name):
        raise NotInThisReleaseError(f"this release has no {getattr(owner, '__name__', type(owner).__name__)}.{name}")
    return getattr(owner, name)


def require_equal(what: str, found: Any, expected: Any) -> None:
    """Raises `WrongValueError` unless the two are equal."""
    if found != expected:
        raise WrongValueError(f"{what} is {found}, and should be {expected}")


def fixed_noise(name: str, shape: Any) -> Any:
    """Values from -1 to 1 that depend only on the name, and that half precision holds exactly."""
    noise = bytearray(hashlib.shake_128(name.encode()).digest(torch.Size(shape).numel()))
    return torch.frombuffer(noise, dtype=torch.int8).float().view(shape) / 128


def gathered(parameters: list[Any], to_change: bool = False) -> contextlib.AbstractContextManager[Any]:
    """Makes the parameters whole for a block, if ZeRO-3 has split them."""
    if not any(hasattr(parameter, "ds_id") for parameter in parameters):
        return contextlib.nullcontext()
    import deepspeed

    context: contextlib.AbstractContextManager[Any] = deepspeed.zero.GatheredParameters(
        parameters, modifier_rank=0 if to_change else None
    )
    return context


def next_token_loss(logits: Any, labels: Any, reduction: str = "mean") -> Any:
    """A script's own cross-entropy."""
    return torch.nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten(), reduction=reduction
    )


def without_labels(inputs: dict[str, Any]) -> dict[str, Any]:
    """The inputs with which a model computes no loss."""
    return {name: value for name, value in inputs.items() if name != "labels"}


def use_in_training(model: Any, forward: Callable[..., Any]) -> None:
    """Gives the model another forward pass for training. It evaluates and generates with its own."""
    own_forward = model.forward

    @functools.wraps(own_forward)
    def either(**inputs: Any) -> Any:
        return forward(**inputs) if model.training else own_forward(**inputs)

    model.forward = either
