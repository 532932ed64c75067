"""Warns of settings in a user's config that do nothing, or contradict each other."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from runner.dsconfig import keys
from runner.dsconfig.reader import UserConfig
from runner.formatting import count, listing
from runner.plan.cell_config import user_axes
from runner.plan.cell_config.overlay import BATCH_KEYS

_NEED_STAGE_3 = ("offload_param", "stage3_", "sub_group_size", "zero_hpz", "zero_quantized", "mics_")


def of(user: UserConfig, ranks: Collection[int], named: Collection[str]) -> list[str]:
    """`ranks` holds the counts that its cells have."""
    return [*user.warnings, *(f"{user.path}: {sentence}" for sentence in _sentences(user, sorted(ranks), named))]


def _sentences(user: UserConfig, ranks: list[int], named: Collection[str]) -> Iterator[str]:
    config, own = user.content, user_axes.axes_of(user)
    zero, stage = config["zero_optimization"], own["zero_stage"]
    idle = [key for key, value in zero.items() if key != "stage" and value is not False]
    if stage != 0:
        idle = [key for key in idle if stage != 3 and key.startswith(_NEED_STAGE_3)]
    if idle:
        yield f"at stage {stage}, {listing(idle)} {'does' if len(idle) == 1 else 'do'} nothing."
    if stage == 3 and (few := [one for one in ranks if one < int(own["hpz"])]) and "hpz" not in named:
        yield (
            f"zero_hpz_partition_size {own['hpz']} is larger than the world of {count(few[0], 'rank')}. "
            "Add nodes, or set matrix.hpz=."
        )
    whole, micro, steps = (keys.given(config, key) for key in BATCH_KEYS)
    for world in ranks if whole else ():
        shares = world * (steps or 1) * (micro or 1)
        if whole != shares if micro and steps else whole % shares:
            parts = [f"{name} {size}" for name, size in (("micro-batch", micro), ("accumulation", steps)) if size]
            yield (
                f"the batch sizes do not multiply out: train_batch_size {whole} does not fit "
                f"{' x '.join([*parts, count(world, 'rank')])}, and DeepSpeed would refuse that. It is worked out anew."
            )
    halves = user_axes.open_precisions(user)
    if halves and own["precision"] == "fp32" and "precision" not in named:
        yield f'its precision is "auto", which comes to fp32. For {halves[0]}, add matrix.precision={halves[0]}.'
    if "max_grad_norm" in keys.get(config, "optimizer.params", {}):
        yield "DeepSpeed rejects optimizer.params.max_grad_norm. Use gradient_clipping."
    if "gradient_clipping" not in config:
        yield "it leaves gradient_clipping to DeepSpeed's default, which differs between releases."
