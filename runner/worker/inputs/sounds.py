"""The ways in which speech models take a sound: as a waveform, or as a spectrogram with either axis first."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

from .row_format import Media, fixed, noise, setting, token

_SAMPLES = 6400  # 20 frames of wav2vec 2.0
_FRAMES = (96, 100)  # some models need a multiple of 8, and some of 100
_FEATURES = ("feature_projection_input_dim", "input_feat_per_channel", "input_dim", "num_mel_bins", "feature_size")


def tokens(model: Any) -> dict[str, Any]:
    """The field of a `RowFormat` for the token that stands for a part of a sound."""
    return {"placeholder": token(model.config, "audio_token_id", "audio_token_index")}


def possible_inputs(model: Any) -> Iterator[Media]:
    """Each form that the model's `forward` has an argument for."""
    config = model.config
    arguments = inspect.signature(model.forward).parameters
    # Where there is no text, `attention_mask` is that of the sound.
    mask_names = ["input_features_mask", "feature_attention_mask", "padding_mask"]
    if "input_ids" not in arguments:
        mask_names.append("attention_mask")
    mask = next((name for name in mask_names if name in arguments), None)

    def with_and_without_a_mask(sound: Media, length: int) -> Iterator[Media]:
        if mask:
            yield sound | {mask: fixed([1] * length)}
        yield sound

    if "input_values" in arguments:
        for shape in ((_SAMPLES,), (1, _SAMPLES)):
            yield from with_and_without_a_mask({"input_values": noise(*shape)}, _SAMPLES)
    if "input_features" in arguments:
        bins = setting(config, *_FEATURES) or setting(config, "hidden_size")
        widths = dict.fromkeys([bins * (setting(config, "num_stacked_frames") or 1), 2 * bins, 4 * bins])
        # Whisper's encoder, which many models have, takes just twice as many frames as it has positions.
        positions = setting(config, "max_source_positions") if setting(config, "num_mel_bins") else None
        for width, frames in itertools.product(widths, (2 * positions, *_FRAMES) if positions else _FRAMES):
            for shape in ((width, frames), (frames, width)):
                yield from with_and_without_a_mask({"input_features": noise(*shape)}, frames)
