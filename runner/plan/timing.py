"""Decides which cells are timed, and how."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from runner.config.settings import TimingSettings
from runner.plan import conditions
from runner.plan.axes import BUILT_IN, AxisSet, Point
from runner.plan.cells import Cell, TimingPlan

_MESSAGE_BYTES = {"cpu": [2**18, 2**22], "cuda": [2**16, 2**20, 2**24, 2**28]}


def plan(settings: TimingSettings, device: str, spot_checks: list[str]) -> TimingPlan | None:
    """None if nothing is timed."""
    if settings.enabled is False or not (settings.enabled or spot_checks):
        return None
    return TimingPlan(
        steps=settings.steps,
        warm_up=settings.warm_up,
        message_bytes=sorted(set(settings.message_bytes)) or _MESSAGE_BYTES[device],
        interleave=settings.interleave,
        spot_checks=None if settings.enabled else spot_checks,
    )


def spot_checks(
    settings: TimingSettings, axis_set: AxisSet, points: Mapping[str, Point], cells: Collection[Cell]
) -> list[str]:
    """For each condition, the id of the plainest point that meets it and is not picked yet, if it is among the `cells`.

    `points` has the whole sweep, so that a cell that `cells=` names is timed only if the sweep would time it.
    """
    picked: list[str] = []
    for raw in settings.spot_checks:
        condition = conditions.parse(raw, "timing.spot_checks", axis_set)
        matching = [name for name in points if name not in picked and conditions.holds(condition, points[name])]
        if matching:
            picked.append(min(matching, key=lambda name: _departures(points[name])))
    return [cell.id for cell in cells if cell.id in picked and cell.has_costs and not cell.cannot_run]


def _departures(point: Point) -> tuple[int, int, int]:
    """More nodes or micro-batches take longer to time. Then it counts the axes that are not at their default."""
    return int(point["nodes"]), int(point["grad_accum"]), changed_axes(point)


def changed_axes(point: Point) -> int:
    """How many of its axes are not at their default."""
    return sum(value != BUILT_IN.defaults.get(name) for name, value in point.items())
