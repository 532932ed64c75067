"""Decides which cells are timed, and how."""

from __future__ import annotations

from collections.abc import Sequence

from runner.config.settings import TimingSettings
from runner.plan import conditions
from runner.plan.axes import BUILT_IN, AxisSet
from runner.plan.cells import Cell, TimingPlan

_MESSAGE_BYTES = {"cpu": [2**18, 2**22], "cuda": [2**16, 2**20, 2**24, 2**28]}


def plan(settings: TimingSettings, device: str, comparable: Sequence[Cell], axis_set: AxisSet) -> TimingPlan | None:
    """None if nothing is timed. `comparable` has the cells from which the spot checks may be picked."""
    spot_checks = None
    if not settings.enabled:
        spot_checks = _spot_checks(settings, comparable, axis_set)
        if settings.enabled is False or not spot_checks:
            return None
    return TimingPlan(
        steps=settings.steps,
        warm_up=settings.warm_up,
        message_bytes=sorted(set(settings.message_bytes)) or _MESSAGE_BYTES[device],
        interleave=settings.interleave,
        spot_checks=spot_checks,
    )


def _spot_checks(settings: TimingSettings, cells: Sequence[Cell], axis_set: AxisSet) -> list[str]:
    """For each condition, the plainest cell that meets it and is not picked yet."""
    picked: list[str] = []
    for raw in settings.spot_checks:
        condition = conditions.parse(raw, "timing.spot_checks", axis_set)
        matching = [cell for cell in cells if cell.id not in picked and conditions.holds(condition, cell.axes)]
        if matching:
            picked.append(min(matching, key=_departures).id)
    return picked


def _departures(cell: Cell) -> tuple[int, int, int]:
    """More ranks or micro-batches take longer to time. Then it counts the axes that are not at their default."""
    changed = sum(value != BUILT_IN.defaults.get(name) for name, value in cell.axes.items())
    return cell.ranks, int(cell.axes["grad_accum"]), changed
