"""Loops that run the backward pass, or reduce the gradients, in another way. Each has the plain loop's gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .base import Loop, NotInThisReleaseError, WeightedBatch, needed, next_token_loss, without_labels


class TwoBackwards(Loop):
    """A step has twice as many backward passes as the config says, and the script marks the last."""

    def micro_batches(self, engine: Any, step: int, planned: list[WeightedBatch]) -> list[WeightedBatch]:
        return [(inputs, weight) for inputs, weight in planned for _ in range(2)]


class OutputBackward(Loop):
    """The backward pass starts from the logits, with a gradient that the script has computed, as in GradCache."""

    def change_engine(self, engine: Any) -> None:
        if not getattr(engine, "_support_torch_style_backward", False) or engine.fp16_enabled():
            raise NotInThisReleaseError(
                "DeepSpeed says that it does not support tensor.backward() in this configuration"
            )

    def loss(self, wrapped: Any, inputs: dict[str, Any]) -> Any:
        self._logits = wrapped(**without_labels(inputs)).logits
        self._cut = self._logits.detach().requires_grad_()
        return next_token_loss(self._cut, inputs["labels"])

    def backward(self, engine: Any, loss: Any) -> None:
        (gradient,) = torch.autograd.grad(loss, self._cut)
        self._logits.backward(gradient)
        del self._logits, self._cut


class NoSync(Loop):
    """`engine.no_sync()` holds the reduction back until the last micro-batch."""

    def around_micro_batch(self, engine: Any, last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if last else needed(engine, "no_sync")()


class Coalesced(Loop):
    """`engine.coalesce_grad_reduction()` reduces the gradients of all micro-batches at once."""

    @contextlib.contextmanager
    def around_step(self, engine: Any) -> Iterator[None]:
        with needed(engine, "coalesce_grad_reduction")():
            yield
        engine.set_gradient_accumulation_boundary(True)
