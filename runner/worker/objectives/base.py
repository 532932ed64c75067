"""The interface of an objective."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from ..inputs.layouts import Columns, TokenSequence


class Objective(ABC):
    """All that differs from one kind of training to another: the model's class, its batches and its loss."""

    description: str  # as in "it is no ... that transformers knows"
    peft_task_type: str

    @property
    @abstractmethod
    def auto_class(self) -> Any:
        """The `AutoModelFor...` class that builds and loads such a model."""

    @abstractmethod
    def import_model_code(self, config: Any) -> None:
        """Imports the model's module without building a model, so that forked ranks need not."""

    @abstractmethod
    def check_config(self, config: Any) -> None:
        """Raises `UnusableError` for a model that `auto_class` would build, but that is meant for something else."""

    @abstractmethod
    def lay_out(self, layout: str, documents: Iterator[TokenSequence], rows: int, length: int) -> Columns:
        """The model's inputs and labels for that many rows, by argument name. `layout` is a value of `matrix.rows`."""

    @abstractmethod
    def count_labels(self, labels: Any) -> int:
        """How many terms the loss of these rows is the mean of. Micro-batches are weighted by it."""

    @abstractmethod
    def reference_loss(self, forward: Callable[..., Any], inputs: Columns, dtype: Any) -> Any:
        """The mean loss, computed in `dtype` from the outputs of `forward(**inputs)`.

        It must not use the model's own loss, or the reference would share a fault in that code.
        """
