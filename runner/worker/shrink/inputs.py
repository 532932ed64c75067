"""Fits a model to small inputs: a vocabulary of bytes, short rows, small images and short sounds."""

from __future__ import annotations

import re

from .settings import Settings, counts, first_count, is_count, limit, sections
from .widths import like

_BYTES = 256
_FIRST_MOVED_ID = 4  # lower ids are control characters, which no text has
_TOKEN_ID = re.compile(r"(token|_start|_end|_newline|_patch|_col|_res|_loc|_subpatch|_mask)_(ids?|index)$")
_VOCABULARY = re.compile(r"vocab_size|_vocab$|^num_hash_buckets$")
_POSITIONS = re.compile(
    r"^(position_embedding_size|seq_len|max_((en|de)coder_)?position_embeddings|n_positions|n_ctx|max_seq_len|context_length)$"
)
# Each is shorter than a row afterwards, or it would have no effect.
_WINDOW = re.compile(
    r"^(sliding_window(_size)?|attention_(chunk|window)_size|attention_window|local_attention|keep_window_size"
    r"|(mamba_)?chunk_size|index_topk|local_radius|local_attention_window_len|(local|lsh)_attn_chunk_length)$"
)
_WINDOW_TOKENS = 16
_LEAST_POSITIONS = 512
_PATCHES_A_SIDE = 4
_SOUND_POSITIONS = 16


def reduce(settings: Settings, ranks: int, seq_len: int) -> None:
    """Edits the settings. Each vocabulary keeps the divisors that its size shares with `ranks`."""
    _reduce_vocabularies(settings, ranks)
    for section in sections(settings):
        limit(section, _WINDOW, _WINDOW_TOKENS)
        limit(section, re.compile(r"^(codebook_size|num_embeddings)$"), _BYTES)
        # The length in a rotary embedding's settings costs no parameters, and its scaling depends on it.
        if not any(str(key).startswith("rope_") for key in section):
            for key in counts(section, _POSITIONS):
                section[key] = max(min(section[key], _LEAST_POSITIONS), 2 * seq_len)
        if "num_mel_bins" in section:
            limit(section, re.compile("^max_source_positions$"), _SOUND_POSITIONS)
        _reduce_images(section)
    if "image_grid_pinpoints" in settings:  # the sizes of the grids of tiles that an image may be cut into
        size = settings["vision_config"]["image_size"]
        settings["image_grid_pinpoints"] = [[size, 2 * size]]


def _reduce_vocabularies(settings: Settings, ranks: int) -> None:
    """Special tokens take the ids after those of the bytes."""
    moved: dict[int, int] = {}

    def move(token: int) -> int:
        if not is_count(token) or token < _FIRST_MOVED_ID:
            return token
        return moved.setdefault(token, _BYTES + len(moved))

    for section in sections(settings):
        for key, value in section.items():
            if _TOKEN_ID.search(str(key)):
                section[key] = [move(token) for token in value] if isinstance(value, list) else move(value)
        for key in ("suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids", "bad_words_ids"):
            section.pop(key, None)
    least = _BYTES + len(moved)
    for section in sections(settings):
        for key, size in counts(section, _VOCABULARY).items():
            is_of_the_text = key == "vocab_size"
            if size > least or is_of_the_text:
                section[key] = like(size, least, ranks)


def _reduce_images(section: Settings) -> None:
    patch = section.get("patch_size", 0)
    size = section.get("image_size", 0)
    if is_count(patch) and is_count(size):
        section["image_size"] = min(size, _PATCHES_A_SIDE * patch)
    elif isinstance(patch, list) and isinstance(size, list):
        section["image_size"] = [_PATCHES_A_SIDE * side for side in patch]
    limit(section, re.compile(r"^(latent_query_num|num_query_tokens|resampler_n_latents)$"), 4)
    if first_count(section, "mm_tokens_per_image"):
        section["mm_tokens_per_image"] = (_PATCHES_A_SIDE // 2) ** 2
