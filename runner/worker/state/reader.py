"""The interface through which probes read a model in training, whatever holds its state."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


class StateReader:
    """Reads plain PyTorch, with optional master copies. Subclasses read sharded state, and also return whole tensors.

    Every rank must make the same calls in the same order, since in a subclass each may be a collective.
    """

    shards_gradients = False

    def __init__(self, model: Any, optimizer: Any, masters: dict[Any, Any] | None = None) -> None:
        self.model = model
        self.optimizer = optimizer
        self._masters = masters or {}
        self._parameters = [
            (_WRAPPERS.sub("", name), parameter)
            for name, parameter in model.named_parameters()
            if parameter.is_floating_point() and type(parameter).__name__ != "Params4bit"
        ]

    def parameters(self) -> list[tuple[str, Any]]:
        """The parameters with their names, except quantised ones, whose stored bits are not numbers."""
        return self._parameters

    def modules(self) -> Iterator[tuple[str, Any]]:
        """The modules with their names. A wrapper is left out, and what it wraps takes its name."""
        for name, module in self.model.named_modules():
            if not any(_WRAPPERS.fullmatch(f"{child}.") for child, _ in module.named_children()):
                yield _WRAPPERS.sub("", f"{name}.").removesuffix("."), module

    def live(self, parameter: Any) -> Any:
        """The weights that the next forward pass would compute with."""
        return parameter.detach()

    def master(self, parameter: Any) -> Any:
        """The weights that the optimizer updates."""
        return self._masters.get(parameter, parameter).detach()

    def masters(self) -> Iterator[Any]:
        """The `master` of each parameter, in the order of `parameters`."""
        return (self.master(parameter) for _, parameter in self.parameters())

    def gradient(self, parameter: Any) -> Any | None:
        """The gradient, averaged over the global batch, without the loss scale, and not yet clipped."""
        gradient = self._masters.get(parameter, parameter).grad
        if gradient is not None and gradient.is_sparse:
            gradient = gradient.to_dense()
        scale = getattr(self.optimizer, "grad_scale", None)  # a fused optimizer removes it during its step
        return gradient if gradient is None or scale is None else gradient / scale.item()

    def shard_squares(self) -> float:
        """Where gradients are sharded, the squared norm of those that this rank holds. It makes no collective."""
        raise NotImplementedError

    def moment(self, parameter: Any, key: str) -> Any | None:
        """The optimizer's state under that key, such as `exp_avg`. None if it has none."""
        return self.optimizer.state.get(self._masters.get(parameter, parameter), {}).get(key)

    def moments(self, key: str) -> Iterator[Any | None]:
        """The `moment` of each parameter, in the order of `parameters`."""
        return (self.moment(parameter, key) for _, parameter in self.parameters())
