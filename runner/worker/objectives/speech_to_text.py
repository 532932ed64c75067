"""Transcribing a sound, one token after another."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..inputs import sounds
from ..inputs.row_format import RowFormat
from .media_to_text import MediaToText


class SpeechToText(MediaToText):
    """An encoder-decoder such as Whisper, or a language model with an audio tower."""

    auto_classes = ("AutoModelForSpeechSeq2Seq",)

    @classmethod
    def row_formats(cls, model: Any) -> Iterator[RowFormat]:
        for media in sounds.possible_inputs(model):
            yield from cls.formats_with(model, media, sounds.tokens(model))


OBJECTIVE = SpeechToText
