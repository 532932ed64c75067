"""Writing text about a sound, with a language model that transformers lists among the encoder-decoders."""

from __future__ import annotations

from typing import Any

from .speech_to_text import SpeechToText


class AudioText(SpeechToText):
    """A decoder with an audio tower, such as Qwen2-Audio."""

    auto_classes = ("AutoModelForSeq2SeqLM",)

    @classmethod
    def suits(cls, config: Any) -> bool:
        return super().suits(config) and not getattr(config, "is_encoder_decoder", False)


OBJECTIVE = AudioText
