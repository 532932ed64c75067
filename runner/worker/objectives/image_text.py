"""Writing text about an image."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..inputs import images
from ..inputs.row_format import RowFormat
from .media_to_text import MediaToText


class ImageText(MediaToText):
    """A vision-language model, with one image to a row."""

    auto_classes = ("AutoModelForImageTextToText", "AutoModelForVision2Seq")

    @classmethod
    def row_formats(cls, model: Any) -> Iterator[RowFormat]:
        for media in images.possible_inputs(model):
            yield from cls.formats_with(model, media, images.tokens(model))


OBJECTIVE = ImageText
