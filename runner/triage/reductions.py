"""A cell as something to shrink, and each single step that would make it simpler. Pure."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from runner.config.document import Keys
from runner.plan import axes
from runner.plan.axes import Value
from runner.plan.cell_config import builtin
from runner.plan.cell_config.overlay import BATCH_KEYS
from runner.plan.cells import Cell

PLAINEST: dict[str, Value] = axes.DEFAULTS | {"zero_stage": 0, "procs_per_node": 1}
_BETWEEN: dict[str, dict[Value, tuple[Value, ...]]] = {
    "offload": {"all": ("optimizer", "param"), "nvme": ("optimizer", "param", "all")},
    "zero_stage": {2: (1,), 3: (1, 2)},
}
_HALVED = ("nodes", "procs_per_node", "hpz", "grad_accum")
# An axis sets these, so they go when it does.
_OF_AN_AXIS = (*BATCH_KEYS, *builtin.CLIENT_OPTIMIZER_KEYS, "stage", "device", "type", "autotp_size")
_WHEN_OFF: dict[str, Any] = {"zero_hpz_partition_size": 1, "bf16": {"enabled": False}, "fp16": {"enabled": False}}
_WHEN_OFF |= {"zero_quantized_weights": False, "zero_quantized_gradients": False}


@dataclass(frozen=True)
class Reduction:
    what: str  # the axis or key. Of several steps for one, the boldest comes first
    axes: dict[str, Value] = field(default_factory=dict)
    key: Keys = ()


@dataclass(frozen=True)
class Shape:
    axes: dict[str, Value]
    config: dict[str, Any] | None

    @classmethod
    def of(cls, cell: Cell) -> Shape:
        return cls(
            cell.axes | {"procs_per_node": cell.procs_per_node}, cell.ds_config and _without_idle(cell.ds_config)
        )

    def reductions(self) -> Iterator[Reduction]:
        for name, value in self.needed_axes().items():
            steps = [PLAINEST[name], *_BETWEEN.get(name, {}).get(value, ())]
            steps += [2, int(value) // 2] if name in _HALVED and int(value) > 2 else []
            yield from (Reduction(name, {name: step}) for step in dict.fromkeys(steps))
        if self.axes["nodes"] != 1:
            ranks = int(self.axes["nodes"]) * int(self.axes["procs_per_node"])
            yield Reduction("nodes", {"nodes": 1, "procs_per_node": ranks})
        yield from (Reduction(".".join(keys), key=keys) for keys in self.needed_keys())

    def needed_axes(self) -> dict[str, Value]:
        return {name: value for name, value in self.axes.items() if value != PLAINEST[name] and name != "ds_config"}

    def needed_keys(self) -> dict[Keys, Any]:
        return dict(_leaves(self.config or {}, ()))

    def after(self, reductions: Iterable[Reduction]) -> Shape:
        point, config = dict(self.axes), copy.deepcopy(self.config)
        for reduction in reductions:
            point |= reduction.axes
            if reduction.key:
                section: Any = config
                for key in reduction.key[:-1]:
                    section = section[key]
                del section[reduction.key[-1]]
        point["hpz"] = min(int(point["hpz"]), int(point["nodes"]) * int(point["procs_per_node"]))
        if point["scenario"] != "resume":
            point["resume_from"] = "step"
        return Shape(point, config)


def _leaves(section: dict[str, Any], above: Keys) -> Iterator[tuple[Keys, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*above, key))
        elif key not in (*_OF_AN_AXIS, *_WHEN_OFF) and (*above, key) not in (("bf16", "enabled"), ("fp16", "enabled")):
            yield (*above, key), value


def _without_idle(section: dict[str, Any]) -> dict[str, Any]:
    """Without what is left of an axis that was turned off, and the sections that hold nothing."""
    kept = {key: _without_idle(value) if isinstance(value, dict) else value for key, value in section.items()}
    if "offload_optimizer" not in kept.get("zero_optimization", {}):
        kept.pop("zero_force_ds_cpu_optimizer", None)
    return {key: value for key, value in kept.items() if value != {} and value != _WHEN_OFF.get(key)}
