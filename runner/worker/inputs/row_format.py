"""What a model's rows hold beside their text: its special tokens, and any image or sound."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...protocol.model_loading import JOINED, SIDE_BY_SIDE
from .layouts import IGNORED, Columns

_UNUSED_BYTE = 4


@dataclass(frozen=True)
class MediaInput:
    """One row's part of an argument of the model's `forward`.

    Attributes:
        kind: `noise` for an image or a sound; `fixed` for its sizes or its mask, which every row has alike;
            `placeholders` for 1 at each token that it replaces; `tokens` for 1 at every token.
        shape: Of the noise, or of each token's entry.
        values: Those that are fixed, as nested lists.
    """

    kind: str
    shape: tuple[int, ...] = ()
    values: Any = None


Media = dict[str, MediaInput]  # by the name of its column


def noise(*shape: int) -> MediaInput:
    """An image or a sound of that shape."""
    return MediaInput("noise", shape)


def fixed(values: Any) -> MediaInput:
    """The same list or tensor in every row."""
    return MediaInput("fixed", values=torch.as_tensor(values).tolist())


@dataclass(frozen=True)
class RowFormat:
    """It is found once, when the model's weights are prepared, and stored with their facts."""

    vocabulary: int
    pad_token: int = 0
    end_token: int | None = None
    start_token: int = 0  # of a decoder's input
    mask_token: int = _UNUSED_BYTE
    classes: int = 2
    problem_type: str | None = None
    has_input_ids: bool = True
    has_decoder: bool = False  # the labels are a text of their own, which a decoder writes
    has_decoder_inputs: bool = False  # the model does not make those from the labels
    placeholder: int | None = None  # the token that stands for a part of the media
    placeholders: int = 0  # how many of them a row has before its text
    opening: list[int] = field(default_factory=list)  # the token before those, if the model has one
    closing: list[int] = field(default_factory=list)
    media: Media = field(default_factory=dict)

    @classmethod
    def of(cls, config: Any) -> RowFormat:
        """The format of rows of text alone."""
        return cls(
            vocabulary=setting(config, "vocab_size") or 0,
            pad_token=token(config, "pad_token_id") or 0,
            end_token=token(config, "eos_token_id"),
            start_token=token(config, "decoder_start_token_id") or 0,
            classes=config.num_labels,
            problem_type=getattr(config, "problem_type", None),
        )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> RowFormat:
        """The reverse of `dataclasses.asdict`."""
        media = {name: MediaInput(**column) for name, column in fields["media"].items()}
        return replace(cls(**fields), media=media)

    @property
    def prefix(self) -> list[int]:
        """The tokens before a row's text."""
        if self.placeholder is None:
            return []
        return [*self.opening, *[self.placeholder] * self.placeholders, *self.closing]

    def with_prefix(self, text: Columns) -> Columns:
        """The rows, each after the prefix. Their first token has no label, since nothing predicts it."""
        prefix = torch.tensor(self.prefix, dtype=torch.long).expand(len(text["input_ids"]), -1)
        before = {
            "input_ids": prefix,
            "attention_mask": torch.ones_like(prefix),
            "labels": torch.full_like(prefix, IGNORED),
        }
        columns = {name: torch.cat([before[name], column], dim=1) for name, column in text.items()}
        columns["labels"][:, 0] = IGNORED
        return columns

    def decoder_columns(self, labels: Any) -> Columns:
        """The labels, and the decoder's input if the model needs to be given it."""
        if not self.has_decoder_inputs:
            return {"labels": labels}
        shifted = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=self.start_token)
        return {"labels": labels, "decoder_input_ids": shifted.masked_fill(shifted == IGNORED, self.pad_token)}

    def media_columns(self, tokens: Any) -> Columns:
        """The media of the rows that have this text."""
        rows, length = tokens.shape
        columns = {}
        for name, column in self.media.items():
            if column.kind == "noise":
                columns[name] = torch.stack([_noise(f"{name} {row.tolist()}", column.shape) for row in tokens])
                continue
            if column.kind == "fixed":
                of_a_row = torch.tensor(column.values)
            elif column.kind == "placeholders":
                of_a_row = torch.tensor([int(token == self.placeholder) for token in self.prefix] + [0] * length)
            else:
                of_a_row = torch.ones(len(self.prefix) + length, *column.shape, dtype=torch.long)
            columns[name] = torch.stack([of_a_row] * rows)
        return columns


def as_batch(columns: Columns, dtype: Any) -> Columns:
    """Stacked rows as the model's arguments, with the media in the dtype of its weights."""
    batch = {}
    for name, column in columns.items():
        if name.endswith(JOINED):
            column = column.flatten(0, 1)
        elif name.endswith(SIDE_BY_SIDE):
            column = torch.cat(list(column), dim=-1)
        batch[name.rstrip(JOINED + SIDE_BY_SIDE)] = column.to(dtype) if column.is_floating_point() else column
    return batch


def configs_within(config: Any) -> list[Any]:
    """The config, and those of its sub-models at any depth."""
    inner = [value for value in vars(config).values() if hasattr(value, "model_type")]
    return [config, *(found for sub_config in inner for found in configs_within(sub_config))]


def setting(config: Any, *keys: str) -> Any:
    """The first of these settings that the config has, or else that its text model or another sub-model has."""
    for section in (config, getattr(config, "text_config", None), *configs_within(config)):
        for key in keys:
            if (value := getattr(section, key, None)) is not None:
                return value
    return None


def token(config: Any, *keys: str) -> int | None:
    """The id of a special token. Of several, it is the first."""
    found = setting(config, *keys)
    found = next(iter(found), None) if isinstance(found, list | tuple) else found
    return found if found is not None and found >= 0 else None


def _noise(seed: str, shape: tuple[int, ...]) -> Any:
    """Values from 0 to 2 that are the same on any stack, and exact in every precision."""
    drawn = bytearray(hashlib.shake_128(seed.encode()).digest(math.prod(shape)))
    return torch.frombuffer(drawn, dtype=torch.uint8).float().view(shape) / 128
