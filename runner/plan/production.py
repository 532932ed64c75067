"""Adds the cells that look for races between a GPU's streams.

The probes wait for the device, which supplies any wait that a library forgot. So a cell that uses several streams gets
a twin with `run_as=production`.
"""

from __future__ import annotations

from collections.abc import Collection

from runner.dsconfig import keys
from runner.plan.axes import Point
from runner.plan.command import CommandTemplate
from runner.plan.matrix import Matrix
from runner.protocol.scenarios import SCENARIOS


def with_twins(
    points: dict[str, Point], matrix: Matrix, template: CommandTemplate | None, without: Collection[str]
) -> dict[str, Point]:
    """Returns the points by id, and after each one that overlaps communication with computation, its twin.

    Those whose ids are in `without` get none. Whether a command overlaps is known only if it takes the cell's
    DeepSpeed config.
    """
    if "run_as" in matrix.named_axes or (template and not {"run_as", "overlap_comm"} <= {*template.effective_axes}):
        return points
    label = template.label if template else matrix.axis_set.label
    extended = {}
    for cell_id, point in points.items():
        extended[cell_id] = point
        scenario = SCENARIOS[str(point["scenario"])]
        if cell_id not in without and (scenario.trains or template) and _overlaps(point, matrix):
            # It runs what its reference runs, and so leaves out saving and resuming.
            twin = point | {"run_as": "production", "scenario": scenario.reference, "resume_from": "step"}
            extended[label(twin)] = twin
    return extended


def _overlaps(point: Point, matrix: Matrix) -> bool:
    if point["zero_stage"] == 0:
        return point["parallel"] in ("fsdp", "fsdp2")
    if point["overlap_comm"] != "default":
        return point["overlap_comm"] == "true"
    by_default = point["zero_stage"] == 3
    config = matrix.configs.get(str(point["ds_config"]))
    if config is None:
        return by_default
    return bool(keys.get_explicit(config.content, "zero_optimization.overlap_comm", by_default))
