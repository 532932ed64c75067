"""The axes of the matrix: their values, their defaults, and how each shows in a cell's id."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from runner.dsconfig.reader import NO_CONFIG
from runner.errors import UsageError, choose_from
from runner.formatting import slug
from runner.protocol.drivers import DRIVERS
from runner.protocol.scenarios import SCENARIOS

Value = int | str
Axes = Mapping[str, Value]


@dataclass(frozen=True)
class Axis:
    default: Value
    choices: tuple[Value, ...] = ()
    counts: bool = False  # takes any whole number from 1, beside its choices
    tag: str = "{}"
    always_tagged: bool = False  # other axes show only off their default, so that a new axis changes no id
    changes_result: bool = False  # cells that differ here cannot share a reference


AXES: dict[str, Axis] = {
    "model": Axis("tiny-llama", always_tagged=True, changes_result=True),
    "zero_stage": Axis(3, (0, 1, 2, 3), tag="z{}", always_tagged=True),
    "offload": Axis("none", ("none", "optimizer", "param", "all", "nvme"), tag="offload_{}"),
    "hpz": Axis(1, ("node",), counts=True, tag="hpz{}"),
    "nodes": Axis(1, counts=True, tag="n{}", always_tagged=True),
    "procs_per_node": Axis("default", ("default",), counts=True, tag="p{}"),
    "precision": Axis("fp32", ("fp32", "bf16", "fp16"), always_tagged=True, changes_result=True),
    "grad_accum": Axis(1, counts=True, tag="ga{}"),
    "driver": Axis("engine", tuple(name for name in DRIVERS if name != "reference")),
    "scenario": Axis("train", tuple(SCENARIOS), changes_result=True),
    "resume_from": Axis("step", ("step", "epoch", "universal")),
    "parallel": Axis("zero", ("zero", "ddp", "tp", "autotp", "fsdp2")),
    "adapter": Axis("none", ("none", "lora", "qlora"), changes_result=True),
    "attention": Axis("sdpa", ("eager", "sdpa", "flash")),
    "quantize": Axis("none", ("none", "weights", "gradients"), tag="quantize_{}"),
    "optimizer": Axis("adamw", ("adamw", "sgd", "deepspeed", "own"), tag="optim_{}", changes_result=True),
    "checkpointing": Axis("none", ("none", "non_reentrant", "reentrant")),
    "clipping": Axis("active", ("active", "inactive"), tag="clip_{}", changes_result=True),
    "schedule": Axis("warmup", ("warmup", "constant", "own"), tag="lr_{}", changes_result=True),
    "rows": Axis("even", ("even", "padded", "packed"), changes_result=True),
    "scaling": Axis("strong", ("strong", "weak")),
    "ds_config": Axis(NO_CONFIG),  # the name of a file of ds_config=
}
WITHOUT_DEEPSPEED = ("ddp", "fsdp2", "tp")
DEFAULTS: dict[str, Value] = {name: axis.default for name, axis in AXES.items()}


def find(name: str, where: str) -> Axis:
    if name not in AXES:
        raise UsageError(f"{where}.{name} is not an axis. {choose_from(name, AXES, f'{where}.')}")
    return AXES[name]


def parse(name: str, given: object, where: str) -> Value:
    axis = find(name, where)
    if isinstance(given, bool):
        cure = "1 is off" if axis.counts else choose_from(given, axis.choices)
        raise UsageError(f"{where}.{name}: YAML reads off, on, no and yes as booleans, which no axis takes. {cure}")
    text = "none" if given is None else str(given).strip()
    if not axis.choices and not axis.counts and text and isinstance(given, str):
        return text
    value: Value = int(text) if re.fullmatch(r"[0-9]{1,9}", text) else text.lower()
    if value in axis.choices or (axis.counts and isinstance(value, int) and value >= 1):
        return value
    if axis.counts:
        cure = f"Use a whole number from 1{''.join(f', or {choice}' for choice in axis.choices)}."
    else:
        cure = choose_from(text, axis.choices) if axis.choices else "Give a name."
    raise UsageError(f"{where}.{name}={text} is not valid. {cure}")


def parse_all(name: str, given: object, where: str) -> list[Value]:
    values = [parse(name, one, where) for one in (given if isinstance(given, list) else [given])]
    if not values:
        raise UsageError(f"{where}.{name} has no values, which would leave no cells. Give at least one.")
    return values


def procs(point: Axes, default: int) -> int:
    return default if point["procs_per_node"] == "default" else int(point["procs_per_node"])


def settle(point: Axes, procs_per_node: int) -> dict[str, Value]:
    """Gives `hpz=node` its number, and no ZeRO stage to a strategy that has none."""
    settled = dict(point)
    if point["hpz"] == "node":
        settled["hpz"] = procs(point, procs_per_node)
    if point["parallel"] in WITHOUT_DEEPSPEED:
        settled["zero_stage"] = 0
    return settled


def label(axes: Axes, names: Iterable[str] = AXES) -> str:
    """A readable name that is safe in a path, such as `tiny-llama-z3-hpz2-n2-fp32`."""
    shown = [name for name in names if AXES[name].always_tagged or axes.get(name, DEFAULTS[name]) != DEFAULTS[name]]
    return "-".join(AXES[name].tag.format(slug(str(axes[name]))) for name in shown)
