"""The interface of an objective."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
import transformers

from ..compat import transformers_api
from ..inputs.layouts import IGNORED, Columns, TokenSequence
from ..inputs.row_format import RowFormat

Forward = Callable[..., Any]


class Objective(ABC):
    """All that differs from one kind of training to another: the model's class, its batches and its loss."""

    auto_classes: ClassVar[tuple[str, ...]]  # the names of the `AutoModelFor...` classes that may build its models
    peft_task_type: ClassVar[str | None] = None
    layouts: ClassVar[tuple[str, ...]] = ("even", "padded")  # the values of `matrix.rows` that it has
    generates: ClassVar[bool] = False  # whether its models continue a prompt of text alone

    def __init__(self, row_format: RowFormat) -> None:
        self.row_format = row_format

    @classmethod
    def name(cls) -> str:
        """That of its module."""
        return cls.__module__.rpartition(".")[2]

    @classmethod
    def auto_class(cls, model_type: str) -> Any:
        """The class that builds and loads a model of this type, or None if this transformers has none."""
        for name in cls.auto_classes:
            if transformers_api.class_names(name, model_type):
                return getattr(transformers, name)
        return None

    @classmethod
    def suits(cls, config: Any) -> bool:
        """Whether a model with this config can be trained so."""
        return cls.auto_class(config.model_type) is not None

    @classmethod  # noqa: B027
    def configure(cls, config: Any) -> None:
        """Sets what this objective needs in a config that may have been made for another."""

    @classmethod
    def configure_and_tell(cls, config: Any) -> bool:
        """Calls `configure`, and says whether that changed anything."""
        before = config.to_dict()
        cls.configure(config)
        return bool(config.to_dict() != before)

    @classmethod
    def row_formats(cls, model: Any) -> Iterator[RowFormat]:
        """The formats of row that the model may take, the likeliest first."""
        yield RowFormat.of(model.config)

    @abstractmethod
    def lay_out(self, layout: str, documents: Iterator[TokenSequence], rows: int, length: int) -> Columns:
        """The model's inputs and labels for that many rows, by argument name. `layout` is one of `layouts`."""

    def count_labels(self, labels: Any) -> int:
        """How many terms the loss of these rows is the mean of. Micro-batches are weighted by it."""
        return int((labels != IGNORED).sum())

    def reference_loss(self, forward: Forward, inputs: Columns, dtype: Any) -> Any:
        """The mean loss, computed in `dtype` from the outputs of `forward(**inputs)`.

        It must not use the model's own loss, or the reference would share a fault in that code. Here, each logit
        is judged against the label in the same place.
        """
        inputs = dict(inputs)
        labels = inputs.pop("labels")
        return cross_entropy(forward(**inputs).logits, labels, dtype)


def cross_entropy(logits: Any, labels: Any, dtype: Any) -> Any:
    """The mean over the labels that are not ignored."""
    predicted = logits.reshape(-1, logits.shape[-1]).to(dtype)
    return torch.nn.functional.cross_entropy(predicted, labels.flatten(), ignore_index=IGNORED)
