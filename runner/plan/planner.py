"""Turns the points of a matrix into the cells of a plan."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from runner.errors import UsageError
from runner.plan import axes, ds_config, rules
from runner.plan.cells import Cell, Plan, Skip
from runner.plan.matrix import Point
from runner.plan.models import Model
from runner.plan.settings import Settings

_LEAST_GLOBAL_BATCH = 16
_CPU_PROCS_PER_NODE = 2
_FAMILY_AXES = [name for name, axis in axes.AXES.items() if axis.changes_result]
_PLAINEST: Point = {"zero_stage": 3, "hpz": 1, "quantize": "none", "driver": "engine", "parallel": "zero"}


def plan(settings: Settings, points: list[Point], models: Mapping[str, Model], gpus: int) -> Plan:
    """`gpus` counts those of this machine, which the local launcher shares out among its simulated nodes."""
    device = _device(settings, gpus)
    most_nodes = max(int(point["nodes"]) for point in points)
    fitting = max(1, gpus // most_nodes) if device == "cuda" else _CPU_PROCS_PER_NODE
    procs = settings.procs_per_node or settings.site.procs_per_node or fitting

    distinct = {axes.label(point): point for point in (_resolve(point, procs) for point in points)}
    reasons = {name: _why_not(point, procs, settings) for name, point in distinct.items()}
    valid = [point for name, point in distinct.items() if reasons[name] is None]
    divisor = math.lcm(*(_shares(point, procs) for point in valid))
    global_batch = settings.global_batch or divisor * math.ceil(_LEAST_GLOBAL_BATCH / divisor)
    maker = _CellMaker(settings, models, device, procs, gpus, global_batch)
    cells = [maker.make(point) for point in valid]

    families: dict[str, list[Cell]] = {}
    for cell in cells:
        if cell.cannot_run is None:
            families.setdefault(cell.family, []).append(cell)
    return Plan(
        cells=cells,
        skipped=[Skip(id=name, axes=distinct[name], reason=reason) for name, reason in reasons.items() if reason],
        controls={family: maker.control(members) for family, members in families.items()},
        models=dict(models),
        device=device,
        procs_per_node=procs,
        steps=settings.steps,
        seq_len=settings.seq_len,
        seed=settings.seed,
        recipe=settings.recipe,
        reference="control" if settings.control and settings.reference == "auto" else settings.reference,
    )


@dataclass(frozen=True)
class _CellMaker:
    settings: Settings
    models: Mapping[str, Model]
    device: str
    procs: int
    gpus: int
    global_batch: int

    def make(self, point: Point, global_batch: int | None = None) -> Cell:
        ranks, shares = int(point["nodes"]) * self.procs, _shares(point, self.procs)
        if global_batch is None:
            global_batch = self.settings.micro_batch * shares if self.settings.micro_batch else self.global_batch
        too_few = f"it needs {ranks} GPUs, and this machine has {self.gpus}; device=cpu would run it"
        return Cell(
            id=axes.label(point),
            axes=point,
            ranks=ranks,
            global_batch=global_batch,
            micro_batch=global_batch // shares,
            ds_config=ds_config.render(
                point,
                micro_batch=global_batch // shares,
                ranks=ranks,
                clip=self.settings.recipe.max_grad_norm,
                bucket_size=self.models[str(point["model"])].bucket_size,
                device=self.device,
            ),
            family=f"{axes.label(point, _FAMILY_AXES)}-b{global_batch}",
            cannot_run=too_few if self.device == "cuda" and ranks > self.gpus else None,
        )

    def control(self, members: list[Cell]) -> Cell:
        """The family's widest cell, since that is known to fit, with its risky options off."""
        widest = max(members, key=lambda cell: (cell.ranks, cell.micro_batch))
        chosen = {name: axes.parse(name, value, "control") for name, value in self.settings.control.items()}
        if fixed := [name for name in chosen if name in _FAMILY_AXES]:
            raise UsageError(f"control.{fixed[0]} would change the result, so it follows each cell. Leave it out.")
        point = _resolve(widest.axes | _PLAINEST | chosen, self.procs)
        problem = rules.why_not(point, self.procs) or _indivisible(point, self.procs, widest.global_batch)
        if problem and chosen:
            raise UsageError(f"The control cell {axes.label(point)} cannot run: {problem}")
        return self.make(point, widest.global_batch)


def _device(settings: Settings, gpus: int) -> Literal["cpu", "cuda"]:
    asked = settings.device or settings.site.device
    if asked == "cuda" and not gpus:
        raise UsageError("device=cuda, but this machine shows no GPU. Check nvidia-smi, or use device=cpu.")
    return "cuda" if gpus and asked != "cpu" else "cpu"


def _resolve(point: Point, procs: int) -> Point:
    return point | {"hpz": procs} if point["hpz"] == "node" else point


def _shares(point: Point, procs: int) -> int:
    """How many micro-batches make one global batch."""
    return int(point["nodes"]) * procs * int(point["grad_accum"])


def _why_not(point: Point, procs: int, settings: Settings) -> str | None:
    return rules.why_not(point, procs) or _indivisible(point, procs, settings.global_batch)


def _indivisible(point: Point, procs: int, global_batch: int | None) -> str | None:
    shares = _shares(point, procs)
    if global_batch is None or global_batch % shares == 0:
        return None
    return (
        f"global_batch={global_batch} does not split over nodes={point['nodes']} x procs_per_node={procs} x "
        f"grad_accum={point['grad_accum']}. Use a multiple of {shares}."
    )
