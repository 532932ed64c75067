"""Makes a model shallow, and keeps one layer of each kind."""

from __future__ import annotations

import re
from typing import Any

from .settings import Settings, counts, is_count, sections

_DEPTH = re.compile(
    r"^(n_layers?|layers|depth|num_blocks|num_layers_per_stack|num_self_attends_per_block|resampler_depth|num_global_layers)$"
    r"|^(\w+_)?num_(hidden_|encoder_|decoder_)?layers$|^(\w+_)?(en|de)coder_layers$"
)
# Lists of the numbers of the layers that have something which the others lack.
_LAYER_NUMBERS = re.compile(r"(_idxs|_indexes|_indices|_layer_ids|_layers|feature_layer)$")
_SOURCES = "kv_source_layers"  # for each layer, the one whose keys and values it uses
_NOT_LAYER_NUMBERS = ("summary_idxs", "no_rope_layers", _SOURCES)
_LEADING_DENSE_LAYERS = re.compile(
    r"^(first_k_dense_replace|num_dense_layers|moe_layer_start_index|max_window_layers)$"
)
_PERIOD = re.compile(r"_layer_period$|_sparse_step$|_interval$|_every_n_layers$|sliding_window_pattern$")


def reduce(settings: Settings, least: int) -> None:
    """Edits the settings, to leave each stack of layers `least` of them, or as many as it lists kinds."""
    for section in sections(settings):
        for key in ("depths", "block_sizes"):  # of each stage of a hierarchy
            if isinstance(section.get(key), list):
                section[key] = [min(depth, least - 1) for depth in section[key]]
        for depth in sorted(set(counts(section, _DEPTH).values()), reverse=True):
            _reduce_section(section, depth, least)
    _fit_references_to_sub_models(settings)


def _reduce_section(section: Settings, depth: int, least: int) -> None:
    lists = {key: value for key, value in section.items() if isinstance(value, list) and value}
    sharing = section.get("num_kv_shared_layers") or 0  # the last layers, which reuse the keys and values of others
    numbered = [key for key, value in lists.items() if _lists_layer_numbers(key, value, depth)]
    per_layer = [key for key, value in lists.items() if len(value) == depth and key not in (*numbered, _SOURCES)]
    sources = lists.get(_SOURCES, range(depth))
    overrides = {int(layer): changes for layer, changes in (section.get("per_layer_config") or {}).items()}

    first_of_kind: dict[str, int] = {}
    for layer in range(depth):
        entries = [_kind(lists[key][layer]) for key in per_layer]
        kind = repr([entries, [layer in lists[key] for key in numbered], overrides.get(layer)])
        kind += f" {layer >= depth - sharing or sources[layer] != layer}"
        first_of_kind.setdefault(kind, layer)
    kept = {*first_of_kind.values(), depth - 1}  # the last may have to be of a certain kind
    kept |= {sources[layer] for layer in kept}
    others = [layer for layer in range(depth) if layer not in kept]
    layers = sorted([*kept, *others[: max(0, least - len(kept))]])
    if len(layers) == depth:
        return

    for key, value in counts(section, _DEPTH).items():
        if value == depth:
            section[key] = len(layers)
    for key in per_layer:
        section[key] = [lists[key][layer] for layer in layers]
    for key in numbered:
        section[key] = [number for number, layer in enumerate(layers) if layer in lists[key]]
    if _SOURCES in lists:
        section[_SOURCES] = [layers.index(sources[layer]) for layer in layers]
    if sharing:
        section["num_kv_shared_layers"] = sum(layer >= depth - sharing for layer in layers)
    if overrides:
        section["per_layer_config"] = {
            str(number): overrides[layer] for number, layer in enumerate(layers) if layer in overrides
        }
    _shorten_patterns(section)


def _lists_layer_numbers(key: str, values: list[Any], depth: int) -> bool:
    are_numbers = all(type(value) is int and 0 <= value < depth for value in values)
    are_distinct = are_numbers and len(set(values)) == len(values)
    return are_distinct and bool(_LAYER_NUMBERS.search(key)) and key not in _NOT_LAYER_NUMBERS


def _kind(entry: Any) -> Any:
    """Of a number that is set for each layer, such as a limit, it matters only whether there is one."""
    return bool(entry) if isinstance(entry, int | float) else entry


def _shorten_patterns(section: Settings) -> None:
    """So that two layers have both kinds, where a rule and no list says which layer is which."""
    for key in counts(section, _LEADING_DENSE_LAYERS):
        section[key] = 1
    for key, period in counts(section, _PERIOD).items():
        offset = key.replace("_period", "_offset")
        section[key] = min(period, 2)
        if offset != key and is_count(section.get(offset)):
            section[offset] %= 2


def _fit_references_to_sub_models(settings: Settings) -> None:
    """A model may name the layers of its vision tower whose outputs it takes."""
    depth = max(counts(settings.get("vision_config") or {}, _DEPTH).values(), default=0)
    for section in sections(settings):
        taken = section.get("vision_feature_layer")
        if depth and isinstance(taken, list):
            section["vision_feature_layer"] = [-1 - number % depth for number in range(len(taken))]
        elif depth and isinstance(taken, int):
            section["vision_feature_layer"] = max(-depth, min(taken, depth))
