"""How the probes see a model in training, whatever holds its state. Every rank must make the same calls."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


class StateReader:
    """Plain PyTorch, with optional master copies. Sharded kinds override the readers, and return whole tensors."""

    shards_gradients = False

    def __init__(self, model: Any, optimizer: Any, masters: dict[Any, Any] | None = None) -> None:
        self.model = model
        self.optimizer = optimizer
        self._masters = masters or {}

    def parameters(self) -> list[tuple[str, Any]]:
        """Without 4-bit ones, whose stored bits are no numbers."""
        return [(name, one) for name, one in self.model.named_parameters() if type(one).__name__ != "Params4bit"]

    def live(self, parameter: Any) -> Any:
        """What the next forward pass would compute with."""
        return parameter.detach()

    def master(self, parameter: Any) -> Any:
        """What the optimizer updates."""
        return self._masters.get(parameter, parameter).detach()

    def masters(self) -> Iterator[Any]:
        """That of each parameter in turn."""
        return (self.master(parameter) for _, parameter in self.parameters())

    def gradient(self, parameter: Any) -> Any | None:
        """Averaged over the global batch, without the loss scale, and not yet clipped."""
        return self._masters.get(parameter, parameter).grad

    def shard_squares(self) -> float:
        """Where gradients are sharded, the squared norm of those that this rank holds. It makes no collective."""
        raise NotImplementedError

    def moment(self, parameter: Any, key: str) -> Any | None:
        return self.optimizer.state.get(self._masters.get(parameter, parameter), {}).get(key)

    def moments(self, key: str) -> Iterator[Any | None]:
        return (self.moment(parameter, key) for _, parameter in self.parameters())
