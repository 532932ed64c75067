"""Turns a sweep into the cells of a plan."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Collection, Mapping
from typing import Literal

from runner.config.settings import Settings, TimingSettings
from runner.dsconfig.reader import UserConfig
from runner.errors import UsageError, require_a_cell
from runner.plan import axes, packages, requested, rules
from runner.plan.cell_config import advice, user_axes
from runner.plan.cell_maker import CellMaker
from runner.plan.cells import Cell, Plan, Skip, Timed
from runner.plan.command import Template
from runner.plan.covering import Point
from runner.plan.matrix import Matrix
from runner.plan.models import Model

_LEAST_GLOBAL_BATCH = 16
_CPU_PROCS_PER_NODE = 2
_MESSAGE_BYTES = {"cpu": [2**18, 2**22], "cuda": [2**16, 2**20, 2**24, 2**28]}


def needs_a_count_of_gpus(settings: Settings) -> bool:
    asked = settings.device or settings.site.device
    stated = settings.launcher.name != "local" and bool(settings.procs_per_node or settings.site.procs_per_node)
    return asked == "auto" or (asked == "cuda" and not stated)


def choose_device(settings: Settings, gpus: int) -> Literal["cpu", "cuda"]:
    asked = settings.device or settings.site.device
    if asked == "cuda" and not gpus and settings.launcher.name != "local":
        if not (settings.procs_per_node or settings.site.procs_per_node):
            raise UsageError("device=cuda, but the cluster lists no GPUs. Check the partition, or set procs_per_node=.")
        return "cuda"  # whether they exist is for the scheduler to say
    if asked == "cuda" and not gpus:
        raise UsageError("device=cuda, but this machine shows no GPU. Check nvidia-smi, or use device=cpu.")
    return "cuda" if gpus and asked != "cpu" else "cpu"


def plan(
    settings: Settings,
    matrix: Matrix,
    models: Mapping[str, Model],
    gpus: int,
    data: str | None,
    template: Template | None = None,
    of_candidates: Mapping[str, UserConfig] | None = None,
    to_exercise: Collection[str] | None = None,
) -> Plan:
    """`gpus` counts those of one machine. The local launcher shares them out among its simulated nodes.

    `to_exercise` is given where no sweep was named, and holds the packages that cells are to be added for.
    """
    device = choose_device(settings, gpus)
    simulated = settings.launcher.name == "local"
    sharing = max(map(int, matrix.values("nodes"))) if simulated else 1
    if device == "cuda":
        _check_ranks_per_gpu(settings, template)
    fitting = max(1, gpus * settings.ranks_per_gpu // sharing) if device == "cuda" else _CPU_PROCS_PER_NODE
    procs = settings.procs_per_node or settings.site.procs_per_node or fitting
    setting = rules.RuleContext(procs, settings.steps, settings.global_batch, models, matrix.configs)

    expansion = matrix.expand(setting)
    distinct = requested.by_id(expansion.points, template)
    if to_exercise is not None and not template and not settings.only:
        distinct |= _variants(expansion.points, matrix, setting, to_exercise, settings.cells)
    reasons = {name: rules.why_not(point, setting) for name, point in distinct.items()}
    valid = {name: point for name, point in distinct.items() if reasons[name] is None}
    divisor = math.lcm(*map(setting.shares, valid.values()))
    global_batch = settings.global_batch or divisor * math.ceil(_LEAST_GLOBAL_BATCH / divisor)
    limit = gpus if simulated and device == "cuda" else None
    maker = CellMaker(settings, setting, matrix, device, limit, global_batch, template)
    cells = [maker.make(valid[name]) for name in _chosen(list(valid), settings.cells)]

    reference_groups: dict[str, list[Cell]] = {}
    for cell in cells:
        if cell.cannot_run is None:
            reference_groups.setdefault(cell.reference_group, []).append(cell)
    controls = {reference_group: maker.control(members) for reference_group, members in reference_groups.items()}
    by_stack = of_candidates or {}
    measured = [*(cell for members in reference_groups.values() for cell in members), *controls.values()]
    changed = {stack: {cell.id: maker.under(config, cell) for cell in measured} for stack, config in by_stack.items()}
    named = requested.Requests(settings, matrix, expansion, setting, template, cells)
    return Plan(
        cells=cells,
        skipped=[Skip(id=name, axes=distinct[name], reason=reason) for name, reason in reasons.items() if reason],
        controls=controls,
        models={name: model for name, model in models.items() if any(cell.model == name for cell in cells)},
        coverage=None if settings.cells else expansion.coverage,
        device=device,
        procs_per_node=procs,
        ranks_per_gpu=max((math.ceil(cell.ranks / limit) for cell in measured), default=1) if limit else 1,
        steps=settings.steps,
        seq_len=settings.seq_len,
        seed=settings.seed,
        data=data,
        recipe=settings.recipe,
        reference="control" if settings.control and settings.reference == "auto" else settings.reference,
        timed=_timed(settings.timing, device) if settings.timing.enabled else None,
        peak_tflops=settings.site.peak_tflops,
        command=template.job if template else None,
        changed=changed,
        warnings=_advice([*matrix.configs.values(), *by_stack.values()], expansion.points, setting, matrix.named),
        requested=[*named.all(), *named.of_candidates(by_stack, changed)] if cells else [],
        overridden=_overridden(matrix.configs, cells),
    )


def _check_ranks_per_gpu(settings: Settings, template: Template | None) -> None:
    if settings.ranks_per_gpu == 1:
        return
    asked = f"ranks_per_gpu={settings.ranks_per_gpu}"
    if settings.launcher.name != "local":
        raise UsageError(
            f"{asked} needs launcher=local. On a cluster each rank gets a GPU of its own, so leave it out."
        )
    if settings.timing.enabled:
        raise UsageError(f"{asked} cannot be timed, since ranks that share a GPU wait for each other. Leave it out.")
    if template and template.job.per == "node":
        raise UsageError(
            f"{asked} needs a command that runs once for each rank, since a launcher gives each of its ranks a GPU. "
            "Write command='python SCRIPT ...', without the launcher."
        )


def _variants(
    points: list[Point], matrix: Matrix, setting: rules.RuleContext, changing: Collection[str], chosen: Collection[str]
) -> dict[str, Point]:
    """Each point again, changed so that it runs a package. One that `cells=` names is there whatever the packages."""
    found = {}
    for package, changes in packages.VARIANTS.items():
        for change in changes if package in changing or chosen else ():
            for point in points:
                variant = point | {axis: value for axis, value in change.items() if axis not in matrix.named}
                name = axes.label(variant)
                if (package in changing or name in chosen) and rules.why_not(variant, setting) is None:
                    found[name] = variant
    return found


def _overridden(configs: Mapping[str, UserConfig], cells: list[Cell]) -> dict[str, list[str]]:
    """By config, the values of its own that the command line has replaced in every cell."""
    found = {}
    for name, config in configs.items():
        own = [cell.axes for cell in cells if cell.axes["ds_config"] == name]
        stated = user_axes.stated_axes(config).items()
        replaced = [f"{axis}={value}" for axis, value in stated if all(one[axis] != value for one in own)]
        if own and replaced:
            found[config.path.name] = replaced
    return found


def _advice(configs: list[UserConfig], points: list[Point], setting: rules.RuleContext, named: set[str]) -> list[str]:
    ranks = {int(point["nodes"]) * setting.procs(point) for point in points}
    return list(dict.fromkeys(sentence for config in configs for sentence in advice.of(config, ranks, named)))


def _timed(timing: TimingSettings, device: str) -> Timed:
    sizes = sorted(set(timing.message_bytes)) or _MESSAGE_BYTES[device]
    return Timed(steps=timing.steps, warm_up=timing.warm_up, message_bytes=sizes)


def _chosen(ids: list[str], patterns: list[str]) -> list[str]:
    for pattern in patterns:
        require_a_cell(pattern, ids, "cells=")
    return [name for name in ids if not patterns or any(fnmatch.fnmatchcase(name, one) for one in patterns)]
