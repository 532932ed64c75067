"""Narrows a model: its heads, hidden sizes and experts.

Sizes that were equal stay equal, in all sub-models, since a projector's output must fit the next model's input.
"""

from __future__ import annotations

import copy
import itertools
import math
import re
from typing import Any

from .settings import Settings, counts, first_count, is_count, limit, sections

HIDDEN_KEYS = ("hidden_size", "d_model", "n_embd", "dim", "emb_dim", "embed_dim", "hidden_dim")
_MAIN_HEADS = (
    "num_attention_heads",
    "num_heads",
    "n_heads",
    "n_head",
    "attention_heads",
    "decoder_attention_heads",
    "encoder_attention_heads",
    "decoder_num_attention_heads",
)
_HEADS = re.compile(r"(^|_)(heads|n_head|heads_per_layer|num_query_groups|attention_num_groups)$")
_HEAD_SIZE = re.compile(r"head_?dim$|head_size$|(^|_)(d_kv|d_head|dim_head|kv_channels|query_pre_attn_scalar)$")
_WIDTH = re.compile(
    r"(hidden|intermediate|embed|embedding|proj|projection|bottleneck|latent|forward|output)_(size|dim|dimension)"
    r"|_(rank|lowrank|width|units)$|(ffn|mlp|expert|emb|adapter_in|adapter_out|codevector|codebook|mid|tdnn|conv)_dim$"
    r"|^(d_model|n_embd|n_inner|dim|d_ff|dff|dim_ff|d_inner|d_latents|mamba_d_ssm|entity_emb_size|dim_model_base)$"
    r"|(conv|base|latent|output|out|downsample|mid|initial)_channels?$|^(num_filters|projector_input_dim|projection_size)$"
)
_NO_WIDTH = re.compile(r"^(position_embedding_size|pos_emb_width|patch_embed_hidden_size|conv_output_size)$")
_EXPERTS = re.compile(r"^(num_experts|num_local_experts|n_routed_experts|moe_num_experts|zero_expert_num)$")
_EXPERTS_OF_A_TOKEN = re.compile(r"^(num_experts_per_tok(en)?|moe_topk|moe_top_k|moe_k|top_k_experts)$")
_STATE_SIZE = re.compile(r"(^|_)(state_size|d_state)$")

_LEAST_HIDDEN = 64
_LEAST_WIDTH = 32
_LEAST_HEAD = 16  # which leaves a partial or a three-part rotary embedding a pair of values for each part
_ALIGNMENT = 16  # grouped matrix products need it
_LARGEST_RATIO = 4  # a width that is up to this many times the hidden size stays so


def like(original: int, least: int, ranks: int, unit: int = 1) -> int:
    """The first multiple of `unit` from `least` on that splits over any divisor of `ranks` just if `original` does."""
    shared = math.gcd(original, ranks)
    multiples = itertools.count(unit * math.ceil(least / unit), unit)
    return next(size for size in multiples if math.gcd(size, ranks) == math.lcm(shared, math.gcd(unit, ranks)))


def narrow(settings: Settings, ranks: int) -> None:
    """Edits the settings. Each size keeps the divisors that it shares with `ranks`."""
    layers = [(section, layer) for section in sections(settings) for layer in _layer_overrides(section)]
    overridden = [set(layer) for _, layer in layers]
    for section, layer in layers:  # so that the rules see a whole layer
        layer.update({key: value for key, value in section.items() if key not in layer and is_count(value)})
    _narrow_sections(settings, ranks)
    for (_, layer), keys in zip(layers, overridden, strict=True):
        for key in layer.keys() - keys:
            del layer[key]


def _layer_overrides(section: Settings) -> list[Settings]:
    return list((section.get("per_layer_config") or {}).values())


def _narrow_sections(settings: Settings, ranks: int) -> None:
    pairs = list(zip(sections(copy.deepcopy(settings)), sections(settings), strict=True))
    for _, section in pairs:
        _shrink_heads(section, ranks)
        _shrink_experts(section, ranks)
    widths = _new_widths(pairs, ranks)
    for original, section in pairs:
        for key in _width_keys(original):
            section[key] = _replace(original[key], widths)
    for original, section in pairs:
        _shrink_head_sizes(original, section)
        _fit_state_space_heads(original, section)


def head_size(section: Settings) -> int:
    """The size of one attention head, or 0 if the section has none."""
    heads = first_count(section, *_MAIN_HEADS)
    return first_count(section, "head_dim") or (first_count(section, *HIDDEN_KEYS) // heads if heads else 0)


def _numbers(value: Any) -> list[int]:
    return [number for number in (value if isinstance(value, list) else [value]) if is_count(number)]


def _replace(value: Any, new: dict[int, int]) -> Any:
    return [new.get(number, number) for number in value] if isinstance(value, list) else new.get(value, value)


def _shrink_heads(section: Settings, ranks: int) -> None:
    """A count of heads that another divided is still divided by it, and still larger, so groups remain."""
    keys = [key for key in section if _HEADS.search(str(key)) and _numbers(section[key])]
    new: dict[int, int] = {}
    for heads in sorted({number for key in keys for number in _numbers(section[key])}):
        divisors = [new[fewer] for fewer in new if heads % fewer == 0]
        new[heads] = min(heads, like(heads, max(divisors, default=1) + 1, ranks, math.lcm(*divisors)))
    for key in keys:
        section[key] = _replace(section[key], new)


def _shrink_experts(section: Settings, ranks: int) -> None:
    has_groups = first_count(section, "n_group", "num_expert_group") > 1
    for key, experts in counts(section, _EXPERTS).items():
        section[key] = min(experts, like(experts, 8 if has_groups else 4, ranks, 2 if has_groups else 1))
    limit(section, _EXPERTS_OF_A_TOKEN, 2)
    limit(section, re.compile(r"^(n_group|num_expert_group)$"), 2)
    limit(section, re.compile(r"^topk_group$"), 1)


def _width_keys(section: Settings) -> list[str]:
    keys = [key for key in section if _WIDTH.search(str(key)) and _numbers(section[key])]
    return [key for key in keys if not _NO_WIDTH.search(key) and not _HEAD_SIZE.search(key)]


def _new_widths(pairs: list[tuple[Settings, Settings]], ranks: int) -> dict[int, int]:
    """By its old value, each width's new one. `pairs` has each section as it was, and with its new heads."""
    units: dict[int, int] = {}  # by width that attention heads split, what its new value must be a multiple of
    for original, section in pairs:
        for key in [key for key in HIDDEN_KEYS if is_count(original.get(key))][:1] + _split_by_heads(original):
            width = original[key]
            heads = [section[key] for key in _MAIN_HEADS if key in counts(original, _HEADS)]
            units[width] = math.lcm(units.get(width, 1), _LEAST_HEAD * math.lcm(*heads))
    new: dict[int, int] = {}
    for width in sorted(units):
        size = like(width, _LEAST_HIDDEN, ranks, units[width])
        while size in new.values():  # sub-models of unequal widths have a projection between them
            size = like(width, size + 1, ranks, units[width])
        new[width] = size if width > _LEAST_WIDTH or width % units[width] else width

    for original, _ in pairs:
        hidden = first_count(original, *HIDDEN_KEYS)
        for width in (number for key in _width_keys(original) for number in _numbers(original[key])):
            if width not in new:
                new[width] = _new_width(width, hidden, new.get(hidden, _LEAST_HIDDEN), ranks)
    return new


def _split_by_heads(section: Settings) -> list[str]:
    """Where a vision tower has both, `hidden_size` is that of its output."""
    return ["embed_dim"] if is_count(section.get("embed_dim")) and counts(section, _HEADS) else []


def _new_width(width: int, hidden: int, new_hidden: int, ranks: int) -> int:
    if hidden and width % hidden == 0 and width // hidden <= _LARGEST_RATIO:
        return new_hidden * width // hidden
    least = new_hidden * 3 // 2 if width > hidden > 0 else _LEAST_WIDTH
    return min(width, like(width, least, ranks, math.gcd(width, _ALIGNMENT)))


def _shrink_head_sizes(original: Settings, section: Settings) -> None:
    heads = first_count(original, *_MAIN_HEADS)
    hidden = first_count(original, *HIDDEN_KEYS)
    is_latent = "qk_rope_head_dim" in original  # its head sizes are sums of each other
    for key, size in counts(original, _HEAD_SIZE).items():
        if is_latent:
            section[key] = 2 * math.ceil(size / 16)
        elif heads and hidden and size * heads in (hidden, 2 * hidden):
            new_share = first_count(section, *HIDDEN_KEYS) // first_count(section, *_MAIN_HEADS)
            section[key] = new_share * (size * heads // hidden)
        else:
            section[key] = min(size, _LEAST_HEAD * math.ceil(size / 128))
    if is_count(original.get("rotary_dim")) and head_size(original):
        section["rotary_dim"] = 2 * math.ceil(original["rotary_dim"] * head_size(section) / head_size(original) / 2)


def _fit_state_space_heads(original: Settings, section: Settings) -> None:
    """Mamba's heads must add up to its inner width, and divide into its groups."""
    limit(section, _STATE_SIZE, 16)
    expand = first_count(section, "mamba_expand", "expand")
    inner = first_count(section, "mamba_d_ssm") or expand * first_count(section, *HIDDEN_KEYS)
    heads = first_count(section, "mamba_n_heads", "n_mamba_heads", "mamba_num_heads", "num_heads")
    if inner and heads:
        limit(section, re.compile(r"^(mamba_)?n_?groups$"), 2)
        for key in ("mamba_d_head", "mamba_headdim", "head_dim" if "num_attention_heads" not in original else ""):
            if is_count(section.get(key)):
                section[key] = inner // heads
