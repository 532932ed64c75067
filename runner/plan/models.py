"""What a value of the `model` axis stands for."""

from __future__ import annotations

from typing import Any

from pydantic import Field, model_validator

from runner.plan.library import Library
from runner.plan.record import Record, validate

_BYTE_VALUES = 256


class Model(Record):
    config: dict[str, Any]  # the keys of a transformers config.json
    pretrain_steps: int = Field(default=150, ge=1)
    lr: float = Field(default=1e-3, gt=0)
    # DeepSpeed's default of 5e8 elements would put a tiny model in one bucket, and costs seconds a rank.
    bucket_size: int = Field(default=50_000, ge=1)

    @model_validator(mode="after")
    def _can_be_built(self) -> Model:
        if "model_type" not in self.config:
            raise ValueError("config.model_type is missing. Name a transformers architecture, such as llama.")
        vocabulary = self.config.get("vocab_size", _BYTE_VALUES)
        if not isinstance(vocabulary, int) or vocabulary < _BYTE_VALUES:
            raise ValueError(f"config.vocab_size={vocabulary} cannot hold the bytes of the text. Use 256 or more.")
        return self


def find(name: str, library: Library) -> Model:
    path = library.path("model", name)
    composed = library.compose("config", [f"+model@chosen='{name}'"])
    return validate(Model, composed.get("chosen"), str(path))
