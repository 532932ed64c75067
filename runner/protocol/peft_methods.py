"""What the recipe sets in peft's config. The drivers and the reproducer both go by it."""

from __future__ import annotations

from typing import Any

# These train a prompt or a few embeddings, and leave every layer frozen.
TRAIN_NO_LAYER = ("trainable_tokens", "prefix_tuning", "prompt_tuning", "p_tuning")
_RANK = 4
_EVERY_LAYER = {"target_modules": "all-linear"}
_PROMPT = {"num_virtual_tokens": 4}
# By method, what the recipe sets in its config.
_SETTINGS: dict[str, dict[str, Any]] = {
    "lora": _EVERY_LAYER | {"r": _RANK, "lora_alpha": 2 * _RANK},
    "loha": _EVERY_LAYER | {"r": _RANK},
    "lokr": _EVERY_LAYER | {"r": _RANK},
    "oft": _EVERY_LAYER,
    "vera": {"r": _RANK},
    # The defaults of these are too large for a tiny model.
    "c3a": {"block_size": 16},
    "road": {"group_size": 16},
    "shira": {"r": _RANK},
    "vblora": {"r": _RANK, "vector_length": 16, "num_vectors": 16},
    "trainable_tokens": {"token_indices": [32, 97, 101]},  # a space, a and e, where tokens are bytes
    "prefix_tuning": _PROMPT,
    "prompt_tuning": _PROMPT,
    "p_tuning": _PROMPT | {"encoder_hidden_size": 16},
}


def config_of(adapter: str, defaults: str, options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of the config, with its `peft_type`. `options` are those of `matrix.peft.*`."""
    method = str(options.get("peft_type", "lora" if adapter == "qlora" else adapter)).lower()
    has_a_default_for_each = method == "lora" and defaults == "library"
    settings = {} if has_a_default_for_each else _SETTINGS.get(method, {})
    return settings | options | {"peft_type": method.upper()}


def keeps_constants(defaults: str, trl: str) -> bool:
    """Whether weights that begin as a constant, such as LoRA's B, are left so. DPO's adapter must add nothing."""
    return defaults == "library" or trl == "dpo"
