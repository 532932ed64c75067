"""Completes the default configs of the model types whose defaults make no working model."""

from __future__ import annotations

from typing import Any

_TWO_EXPERTS_A_TOKEN = {"num_experts_per_tok": 2}
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_IMAGE_TOKEN = {"image_token_id": 1000}
_VISION_START = {"vision_start_token_id": 151652}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_COMPASS = {"rope_parameters": {"full_attention": _ROPE}}
# What the default config of a type leaves to its checkpoints, and cannot be built or run without.
_LEFT_TO_CHECKPOINTS: dict[str, dict[str, Any]] = {
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_v2": _TWO_EXPERTS_A_TOKEN | {"moe_intermediate_size": 1408, "first_k_dense_replace": 1},
    "dots1": _TWO_EXPERTS_A_TOKEN | {"n_routed_experts": 128, "n_shared_experts": 1, "first_k_dense_replace": 1},
    "esm": {"vocab_size": 33, "pad_token_id": 1, "mask_token_id": 3},
    "gemma4": {"vision_config": {}},
    "gemma4_unified": {"vision_config": {}},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 16, "moe_topk": 2},
    "hunyuan_vl": {"text_config": {"head_dim": 128}},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "wav2vec2-bert": {"vocab_size": 32},
    "wav2vec2-conformer": {"vocab_size": 32},
    "xmod": {"default_language": "en_XX"},
    "reformer": {"hash_seed": 0, "num_buckets": 4},
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "granitemoehybrid": {"layer_types": ["mamba", "mamba", "mamba", "attention"] * 8},
    "minicpm_ocr": _IMAGE_TOKEN,
    "minicpmv4_6": _IMAGE_TOKEN,
    "minicpmv4_7": _IMAGE_TOKEN,
    "nemotron_h_omni": _IMAGE_TOKEN,
    "moonshine_streaming": {"num_key_value_heads": 8},
    "blip-2": {"image_token_index": 50265},
    "instructblip": {"image_token_index": 32001},
    "instructblipvideo": {"video_token_index": 32001},
    "qwen2_5_omni_thinker": _VISION_START,
    "qwen3_omni_moe_thinker": _VISION_START,
    "step3p7": {"text_config": {"sliding_window": 512}},
    "voxtral": {"audio_token_id": 24},
}


def completed(keys: dict[str, Any]) -> dict[str, Any]:
    """The keys of a config. If they name only a type, they get what its default lacks."""
    if list(keys) == ["model_type"]:
        return keys | _LEFT_TO_CHECKPOINTS.get(keys["model_type"], {})
    return keys
