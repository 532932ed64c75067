"""Puts the master weights of a ZeRO checkpoint together from its ranks' files, one tensor at a time."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from . import torch_file

_SHARD = re.compile(r"zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt$")


def is_part(path: Path) -> bool:
    """Whether it is one of the files that hold the optimizer's partitions."""
    return path.name.endswith("_optim_states.pt")


def masters(files: list[Path]) -> Iterator[tuple[str, Any]]:
    """The trained tensors of the checkpoint that has these files. Raises if it lacks a part."""
    by_rank = {int(match[1]): path for path in files if (match := _SHARD.search(path.name))}
    if not by_rank:
        return
    states = [torch_file.load(by_rank[rank])["optimizer_state_dict"] for rank in range(len(by_rank))]
    model_file = min(path for path in files if path.name.endswith("mp_rank_00_model_states.pt"))
    shapes_by_group = torch_file.load(model_file)["param_shapes"]
    if "fp32_flat_groups" in states[0]:
        yield from _of_stage_3([state["fp32_flat_groups"] for state in states], shapes_by_group)
    else:
        yield from _of_stages_1_and_2([state["single_partition_of_fp32_groups"] for state in states], shapes_by_group)


def _of_stages_1_and_2(by_rank: list[list[Any]], shapes_by_group: list[dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    """A group's parameters lie end to end, and each rank has one stretch of them."""
    for group, shapes in enumerate(shapes_by_group):
        partitions = [groups[group] for groups in by_rank]
        start = 0
        for name, shape in shapes.items():
            yield name, _cut(partitions, start, math.prod(shape)).view(shape)
            start += math.prod(shape)


def _of_stage_3(by_rank: list[list[Any]], shapes_by_group: list[dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Each rank has an equal, padded share of every parameter."""
    start = 0
    for shapes in shapes_by_group:
        for name, shape in shapes.items():
            share = math.ceil(math.prod(shape) / len(by_rank))
            padded = torch.cat([_cut(groups, start, share) for groups in by_rank])
            yield name, padded[: math.prod(shape)].view(shape)
            start += share


def _cut(pieces: list[Any], start: int, length: int) -> Any:
    """A stretch of the pieces laid end to end. Only that stretch is read."""
    parts = []
    for piece in pieces:
        parts.append(piece.detach()[max(start, 0) : max(start + length, 0)])
        start -= piece.numel()
    return torch.cat(parts)
