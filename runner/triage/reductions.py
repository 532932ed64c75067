"""The single steps that would make a cell simpler. It runs nothing."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from runner.config.document import Keys
from runner.plan import axes
from runner.plan.axes import Value
from runner.plan.cell_config import builtin
from runner.plan.cell_config.overlay import BATCH_KEYS, SECTIONS
from runner.plan.cells import Cell

SIMPLEST_AXES: dict[str, Value] = axes.BUILT_IN.defaults | {"zero_stage": 0, "procs_per_node": 1}
_INTERMEDIATE_VALUES: dict[str, dict[Value, tuple[Value, ...]]] = {
    "offload": {"all": ("optimizer", "param"), "nvme": ("optimizer", "param", "all")},
    "zero_stage": {2: (1,), 3: (1, 2)},
}
_HALVED_AXES = ("nodes", "procs_per_node", "hpz", "grad_accum")
# These keys are not removed one by one. They go when their axis is simplified.
_KEYS_SET_BY_AXES = (
    *BATCH_KEYS,
    *builtin.CLIENT_OPTIMIZER_KEYS,
    "stage",
    "device",
    "type",
    "autotp_size",
    "sequence_parallel_size",
    "autoep_size",
)
# What an axis leaves in the config when it is turned off.
_VALUES_WHEN_OFF: dict[str, Any] = {
    "zero_hpz_partition_size": 1,
    "bf16": {"enabled": False},
    "fp16": {"enabled": False},
    "zero_quantized_weights": False,
    "zero_quantized_gradients": False,
}
_SWITCHES_OF_AXES = (("bf16", "enabled"), ("fp16", "enabled"), ("expert_parallel", "enabled"))


@dataclass(frozen=True)
class Reduction:
    """One step towards a simpler cell: new values for axes, or a key to remove from its config."""

    name: str  # of the axis or the key
    axes: dict[str, Value] = field(default_factory=dict)
    key: Keys = ()


@dataclass(frozen=True)
class CellSetup:
    """The parts of a cell that `minimize` can simplify: its axes and its DeepSpeed config."""

    axes: dict[str, Value]
    config: dict[str, Any] | None

    @classmethod
    def from_cell(cls, cell: Cell) -> CellSetup:
        """Takes a cell's axes, with its ranks as a number, and its config without the keys that do nothing."""
        config = None if cell.ds_config is None else _without_unused_keys(cell.ds_config)
        # What `matrix.ds.*` has set is in the config, and is removed from there like any other key.
        point = {name: value for name, value in cell.axes.items() if not name.startswith("ds.")}
        point |= {axis: "own" for axis, section in SECTIONS.items() if section in (config or {})}
        return cls(point | {"procs_per_node": cell.procs_per_node}, config)

    def reductions(self) -> Iterator[Reduction]:
        """Yields every single step. Of several steps for one axis, the largest comes first."""
        for name, value in self.needed_axes().items():
            for simpler in _simpler_values(name, value):
                yield Reduction(name, axes={name: simpler})
        if self.axes["nodes"] != 1:
            ranks = int(self.axes["nodes"]) * int(self.axes["procs_per_node"])
            yield Reduction("nodes", axes={"nodes": 1, "procs_per_node": ranks})
        for keys in self.needed_keys():
            yield Reduction(".".join(keys), key=keys)

    def needed_axes(self) -> dict[str, Value]:
        """Returns the axes that are not at their simplest. After shrinking, the finding needs each of them."""
        return {name: value for name, value in self.axes.items() if value != _simplest(name) and name != "ds_config"}

    def needed_keys(self) -> dict[Keys, Any]:
        """Returns the config's keys that could be removed. After shrinking, the finding needs each of them."""
        return dict(_removable_keys(self.config or {}, ()))

    def apply(self, reductions: Iterable[Reduction]) -> CellSetup:
        """Returns a copy with the steps applied, and with the axes that depend on them corrected."""
        point = dict(self.axes)
        config = copy.deepcopy(self.config)
        for reduction in reductions:
            point |= reduction.axes
            if reduction.key:
                _delete_key(config, reduction.key)
        ranks = int(point["nodes"]) * int(point["procs_per_node"])
        point["hpz"] = min(int(point["hpz"]), ranks)
        if point["scenario"] != "resume":
            point["resume_from"] = "step"
        for parallel, key in (("ulysses", "sequence_parallel_size"), ("autoep", "expert_parallel")):
            if config and self.axes["parallel"] == parallel != point["parallel"]:
                config.pop(key, None)
        return CellSetup(point, config)


def _simplest(name: str) -> Value:
    return axes.value_of(SIMPLEST_AXES, name)


def _simpler_values(name: str, value: Value) -> list[Value]:
    values = [_simplest(name), *_INTERMEDIATE_VALUES.get(name, {}).get(value, ())]
    if name in _HALVED_AXES and int(value) > 2:
        values += [2, int(value) // 2]
    return list(dict.fromkeys(values))


def _delete_key(config: Any, keys: Keys) -> None:
    section = config
    for key in keys[:-1]:
        section = section[key]
    del section[keys[-1]]


def _removable_keys(section: dict[str, Any], parents: Keys) -> Iterator[tuple[Keys, Any]]:
    for key, value in section.items():
        path = (*parents, key)
        if isinstance(value, dict):
            yield from _removable_keys(value, path)
        elif key not in _KEYS_SET_BY_AXES and key not in _VALUES_WHEN_OFF and path not in _SWITCHES_OF_AXES:
            yield path, value


def _without_unused_keys(section: dict[str, Any]) -> dict[str, Any]:
    """Drops what is left of each axis that is turned off, and the empty sections."""
    kept = {key: _without_unused_keys(value) if isinstance(value, dict) else value for key, value in section.items()}
    if "offload_optimizer" not in kept.get("zero_optimization", {}):
        kept.pop("zero_force_ds_cpu_optimizer", None)
    return {key: value for key, value in kept.items() if value != {} and value != _VALUES_WHEN_OFF.get(key)}
