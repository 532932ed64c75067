"""The ways in which vision-language models take an image.

A checkpoint's processor would know, but a config comes with none, and a stack need not have PIL or torchvision.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...protocol.model_loading import JOINED, SIDE_BY_SIDE
from .row_format import Media, MediaInput, fixed, noise, setting, token

_CHANNELS = 3
_SIDE = 4  # patches to a side of the image, where a model takes any number
_PATCHES = _SIDE * _SIDE
_PIXEL_ARGUMENTS = ("pixel_values_images", "flattened_patches", "pixel_values")
_DESCRIBE_PATCHES = ("image_grid_thw", "image_grid_hw", "spatial_shapes", "image_position_ids", "target_sizes")


@dataclass(frozen=True)
class _Tower:
    """The sizes that a vision tower's config gives, in pixels."""

    config: Any
    patch: int
    size: int
    tiles: int

    @classmethod
    def of(cls, config: Any) -> _Tower:
        tower = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        patch = _first(setting(tower, "patch_size") or 16)
        size = _first(setting(tower, "image_size") or _SIDE * patch)
        return cls(tower, patch, size, setting(tower, "max_num_tiles") or 1)


def tokens(model: Any) -> dict[str, Any]:
    """The fields of a `RowFormat` for the token that stands for a part of an image, and for those around it."""
    config = model.config
    placeholder = token(config, "image_token_id", "image_token_index", "video_token_index")
    if "image_embeds_position_mask" in inspect.signature(model.forward).parameters:  # any token will do
        placeholder = 0
    opening = token(config, "vision_start_token_id", "image_start_token_id")
    closing = token(config, "vision_end_token_id", "image_end_token_id")
    return {
        "placeholder": placeholder,
        "opening": [opening] if opening else [],
        "closing": [closing] if closing else [],
    }


def possible_inputs(model: Any) -> Iterator[Media]:
    """Each form of pixels, with the arguments that describe them."""
    arguments = inspect.signature(model.forward).parameters
    name = next((name for name in _PIXEL_ARGUMENTS if name in arguments), None)
    if name is None:
        return
    tower = _Tower.of(model.config)
    describing = _describing_arguments(model.config, tower)
    forms = [*_whole_images(name, model.config, tower), *_patches(name, tower)]
    if any(key in arguments for key in _DESCRIBE_PATCHES):
        forms.reverse()
    for form in forms:
        yield {
            key: column for key, column in (describing | form).items() if key.rstrip(JOINED + SIDE_BY_SIDE) in arguments
        }


def _whole_images(name: str, config: Any, tower: _Tower) -> Iterator[Media]:
    image = (_CHANNELS, tower.size, tower.size)
    if grids := getattr(config, "image_grid_pinpoints", None):  # the whole image, and then its tiles
        height, width = grids[0]
        yield {name: noise(1 + height * width // tower.size**2, *image), "image_sizes": fixed([height, width])}
    yield {name: noise(*image)}
    yield {name: noise(*image), "image_sizes": fixed([tower.size, tower.size])}
    yield {name: noise(1, *image)}
    yield {name: noise(1, *image), "pixel_attention_mask": fixed([True])}
    yield {name: noise(1, tower.tiles, *image)}


def _patches(name: str, tower: _Tower) -> Iterator[Media]:
    values = _CHANNELS * tower.patch**2
    frames = setting(tower.config, "temporal_patch_size", "patch_temporal") or 1
    merged = setting(tower.config, "pooling_kernel_size", "spatial_merge_size") or 1
    yield {name + SIDE_BY_SIDE: noise(1, _CHANNELS, tower.patch, _PATCHES * tower.patch)}
    yield {name: noise(_PATCHES, 2 + (setting(tower.config, "patch_embed_hidden_size") or values))}  # row, column
    yield {name: noise(_PATCHES, values * merged**2)}
    yield {name: noise(_PATCHES, values), "pixel_attention_mask": fixed([1] * _PATCHES)}
    yield {name + JOINED: noise(_PATCHES, values * merged**2)}
    yield {name + JOINED: noise(_PATCHES, _CHANNELS, tower.patch, tower.patch)}
    yield {name + JOINED: noise(_PATCHES, values)}
    yield {name + JOINED: noise(_PATCHES, values * frames)}


def _describing_arguments(config: Any, tower: _Tower) -> Media:
    high_resolution = setting(getattr(config, "high_res_vision_config", tower.config), "image_size") or tower.size
    return {
        "image_grid_thw": fixed([1, _SIDE, _SIDE]),
        "image_grid_hw": fixed([_SIDE, _SIDE]),
        "spatial_shapes": fixed([_SIDE, _SIDE]),
        "target_sizes": fixed([_SIDE, _SIDE]),
        "image_position_ids": fixed([[column, row] for row in range(_SIDE) for column in range(_SIDE)]),
        "image_merge_sizes": fixed(1),
        "num_local_patches": fixed(0),
        "aspect_ratio_ids": fixed([1]),
        "aspect_ratio_mask": fixed([[1] * tower.tiles]),
        "high_res_pixel_values": noise(_CHANNELS, _first(high_resolution), _first(high_resolution)),
        "qformer_input_ids": fixed([1, 2, 3]),
        "bbox": MediaInput("tokens", (4,)),
        "cross_attention_mask": MediaInput("tokens", (1, tower.tiles)),
        "image_attention_mask": MediaInput("tokens", (1,)),
        "token_type_ids": MediaInput("placeholders"),
        "mm_token_type_ids": MediaInput("placeholders"),
        "moe_mm_token_type_ids": MediaInput("placeholders"),
        "image_embeds_position_mask": MediaInput("placeholders"),
    }


def _first(size: Any) -> int:
    return int(size[0] if isinstance(size, list | tuple) else size)
