"""Turns a sweep into the cells of a plan."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from runner.errors import UsageError, nearest
from runner.plan import axes, ds_config, rules
from runner.plan.cells import Cell, Plan, Skip, Timed
from runner.plan.covering import Point
from runner.plan.matrix import Matrix
from runner.plan.models import Model
from runner.plan.settings import Settings, Timing
from runner.worker.scenarios import SCENARIOS

_LEAST_GLOBAL_BATCH = 16
_CPU_PROCS_PER_NODE = 2
_NEVER_REACHED = 1e6  # a limit that keeps clipping's code on its path, and never engages
_MESSAGE_BYTES = {"cpu": [2**18, 2**22], "cuda": [2**16, 2**20, 2**24, 2**28]}
_FAMILY_AXES = [name for name, axis in axes.AXES.items() if axis.changes_result]
_PLAINEST: Point = {"hpz": 1, "quantize": "none", "driver": "engine", "resume_from": "step"}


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


def plan(settings: Settings, matrix: Matrix, models: Mapping[str, Model], gpus: int, data: str | None) -> Plan:
    """`gpus` counts those of one machine. The local launcher shares them out among its simulated nodes."""
    device = choose_device(settings, gpus)
    simulated = settings.launcher.name == "local"
    sharing = max(map(int, matrix.values("nodes"))) if simulated else 1
    fitting = max(1, gpus // sharing) if device == "cuda" else _CPU_PROCS_PER_NODE
    procs = settings.procs_per_node or settings.site.procs_per_node or fitting
    setting = rules.Setting(procs, settings.steps, settings.global_batch, models)

    points, coverage = matrix.points(setting)
    distinct = {axes.label(point): point for point in points}
    reasons = {name: rules.why_not(point, setting) for name, point in distinct.items()}
    valid = {name: point for name, point in distinct.items() if reasons[name] is None}
    divisor = math.lcm(*map(setting.shares, valid.values()))
    global_batch = settings.global_batch or divisor * math.ceil(_LEAST_GLOBAL_BATCH / divisor)
    maker = _CellMaker(settings, setting, device, gpus if simulated and device == "cuda" else None, global_batch)
    cells = [maker.make(valid[name]) for name in _chosen(list(valid), settings.cells)]

    families: dict[str, list[Cell]] = {}
    for cell in cells:
        if cell.cannot_run is None:
            families.setdefault(cell.family, []).append(cell)
    return Plan(
        cells=cells,
        skipped=[Skip(id=name, axes=distinct[name], reason=reason) for name, reason in reasons.items() if reason],
        controls={family: maker.control(members) for family, members in families.items()},
        models={name: model for name, model in models.items() if any(cell.model == name for cell in cells)},
        coverage=None if settings.cells else coverage,
        device=device,
        procs_per_node=procs,
        steps=settings.steps,
        seq_len=settings.seq_len,
        seed=settings.seed,
        data=data,
        recipe=settings.recipe,
        reference="control" if settings.control and settings.reference == "auto" else settings.reference,
        timed=_timed(settings.timing, device) if settings.timing.enabled else None,
        peak_tflops=settings.site.peak_tflops,
    )


def _timed(timing: Timing, device: str) -> Timed:
    sizes = sorted(set(timing.message_bytes)) or _MESSAGE_BYTES[device]
    return Timed(steps=timing.steps, warm_up=timing.warm_up, message_bytes=sizes)


@dataclass(frozen=True)
class _CellMaker:
    settings: Settings
    setting: rules.Setting
    device: str
    gpus: int | None  # where all of a cell's ranks must fit on one machine's
    global_batch: int

    def make(self, point: Point, global_batch: int | None = None) -> Cell:
        ranks, shares = int(point["nodes"]) * self.setting.procs(point), self.setting.shares(point)
        if global_batch is None:
            whole = self.global_batch * (int(point["nodes"]) if point["scaling"] == "weak" else 1)
            global_batch = self.settings.micro_batch * shares if self.settings.micro_batch else whole
        clip = self.settings.recipe.max_grad_norm if point["clipping"] == "active" else _NEVER_REACHED
        sizes = ds_config.Sizes(
            global_batch, global_batch // shares, ranks, self.setting.models[str(point["model"])].bucket_size
        )
        uses_deepspeed = point["parallel"] not in axes.WITHOUT_DEEPSPEED
        autocast = point["parallel"] in ("ddp", "tp") and point["precision"] != "fp32"
        too_few = f"it needs {ranks} GPUs, and this machine has {self.gpus}; device=cpu would run it"
        return Cell(
            id=axes.label(point),
            axes=point,
            ranks=ranks,
            global_batch=global_batch,
            micro_batch=sizes.micro_batch,
            max_grad_norm=clip,
            autocast=autocast,
            ds_config=ds_config.render(point, sizes, clip, self.device, self.settings.site.nvme_path)
            if uses_deepspeed
            else None,
            family=f"{axes.label(_as_the_reference(point), _FAMILY_AXES)}{'-autocast' * autocast}-b{global_batch}",
            cannot_run=too_few if self.gpus is not None and ranks > self.gpus else None,
        )

    def control(self, members: list[Cell]) -> Cell:
        """The family's widest cell, since that is known to fit, with its risky options off."""
        widest = max(members, key=lambda cell: (cell.ranks, -int(cell.axes["grad_accum"])))
        chosen = {name: axes.parse(name, value, "control") for name, value in self.settings.control.items()}
        if fixed := [name for name in chosen if name in _FAMILY_AXES]:
            raise UsageError(f"control.{fixed[0]} would change the result, so it follows each cell. Leave it out.")
        sharded: Point = {"zero_stage": 3} if widest.axes["parallel"] == "zero" else {}
        point = axes.settle(_as_the_reference(widest.axes) | _PLAINEST | sharded | chosen, self.setting.procs_per_node)
        if chosen and (problem := rules.why_not(point, replace(self.setting, global_batch=widest.global_batch))):
            raise UsageError(f"The control cell {axes.label(point)} cannot run: {problem}")
        return self.make(point, widest.global_batch)


def _as_the_reference(point: Point) -> Point:
    scenario = SCENARIOS[str(point["scenario"])]
    unused = [] if scenario.trains else [name for name in _FAMILY_AXES if name not in ("model", "precision")]
    same: Point = {"optimizer": "adamw"} if point["optimizer"] == "deepspeed" else {}
    return point | same | {name: axes.DEFAULTS[name] for name in unused} | {"scenario": scenario.reference}


def _chosen(ids: list[str], patterns: list[str]) -> list[str]:
    for pattern in patterns:
        if not fnmatch.filter(ids, pattern):
            hint = f"Did you mean {close}?" if (close := nearest(pattern, ids)) else "`plan` lists them."
            raise UsageError(f"cells={pattern} matches no cell of this sweep. {hint}")
    return [name for name in ids if not patterns or any(fnmatch.fnmatchcase(name, one) for one in patterns)]
