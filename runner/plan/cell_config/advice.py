"""Warns of settings in a user's config that do nothing, or contradict each other."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from runner.dsconfig import keys
from runner.dsconfig.reader import UserConfig
from runner.formatting import count, listing
from runner.plan.cell_config import user_axes
from runner.plan.cell_config.overlay import BATCH_KEYS

_NEED_STAGE_3 = ("offload_param", "stage3_", "sub_group_size", "zero_hpz", "zero_quantized", "mics_")


def warnings_for(config: UserConfig, world_sizes: Collection[int], named_axes: Collection[str]) -> list[str]:
    """Lists the warnings about a config, given the world sizes of its cells and the axes that the user named."""
    sizes = sorted(world_sizes)
    warnings = [
        *_unused_zero_keys(config),
        *_oversized_hpz(config, sizes, named_axes),
        *_inconsistent_batch_sizes(config, sizes),
        *_auto_precision(config, named_axes),
        *_clipping(config),
    ]
    return [*config.warnings, *(f"{config.path}: {warning}" for warning in warnings)]


def _unused_zero_keys(config: UserConfig) -> Iterator[str]:
    stage = user_axes.from_config(config)["zero_stage"]
    if stage == 3:
        return
    zero = config.content["zero_optimization"]
    unused = [key for key, value in zero.items() if key != "stage" and value is not False]
    if stage != 0:
        unused = [key for key in unused if key.startswith(_NEED_STAGE_3)]
    if unused:
        verb = "does" if len(unused) == 1 else "do"
        yield f"at stage {stage}, {listing(unused)} {verb} nothing."


def _oversized_hpz(config: UserConfig, world_sizes: list[int], named_axes: Collection[str]) -> Iterator[str]:
    config_axes = user_axes.from_config(config)
    if config_axes["zero_stage"] != 3 or "hpz" in named_axes:
        return
    too_small = [size for size in world_sizes if size < int(config_axes["hpz"])]
    if too_small:
        yield (
            f"zero_hpz_partition_size {config_axes['hpz']} is larger than the world of {count(too_small[0], 'rank')}. "
            "Add nodes, or set matrix.hpz=."
        )


def _inconsistent_batch_sizes(config: UserConfig, world_sizes: list[int]) -> Iterator[str]:
    global_batch, micro_batch, grad_accum = (keys.get_explicit(config.content, key) for key in BATCH_KEYS)
    if not global_batch:
        return
    for world_size in world_sizes:
        product = world_size * (grad_accum or 1) * (micro_batch or 1)
        all_are_set = micro_batch and grad_accum
        fits = global_batch == product if all_are_set else global_batch % product == 0
        if fits:
            continue
        factors = []
        if micro_batch:
            factors.append(f"micro-batch {micro_batch}")
        if grad_accum:
            factors.append(f"accumulation {grad_accum}")
        factors.append(count(world_size, "rank"))
        yield (
            f"the batch sizes do not multiply out: train_batch_size {global_batch} does not fit "
            f"{' x '.join(factors)}, and DeepSpeed would refuse that. It is worked out anew."
        )


def _auto_precision(config: UserConfig, named_axes: Collection[str]) -> Iterator[str]:
    precisions = user_axes.auto_precisions(config)
    if precisions and user_axes.from_config(config)["precision"] == "fp32" and "precision" not in named_axes:
        half = precisions[0]
        yield f'its precision is "auto", which comes to fp32. For {half}, add matrix.precision={half}.'


def _clipping(config: UserConfig) -> Iterator[str]:
    if "max_grad_norm" in keys.get(config.content, "optimizer.params", {}):
        yield "DeepSpeed rejects optimizer.params.max_grad_norm. Use gradient_clipping."
    if "gradient_clipping" not in config.content:
        yield "it leaves gradient_clipping to DeepSpeed's default, which differs between releases."
