"""Combinations that cannot work, or that mean nothing, on any stack.

Each rule reads only the axes that it must, since the covering array mends a point by changing one that was read.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from runner.dsconfig import keys
from runner.dsconfig.reader import UserConfig
from runner.formatting import listing
from runner.plan.axes import WITHOUT_DEEPSPEED, Axes, procs
from runner.plan.cell_config import user_axes
from runner.plan.models import Model
from runner.protocol.messages import CONFIG_REFUSED
from runner.protocol.scenarios import SCENARIOS

_MOST_LISTED = 4096
_SPLIT_TENSORS = ("tp", "autotp")
_DRIVERS_OF = {
    "ddp": ("engine", "trainer", "accelerate"),
    "fsdp2": ("engine",),
    "tp": ("engine",),
    "autotp": ("engine",),
}
_FEWEST_STEPS_TO_RESUME = {"step": 4, "universal": 4, "epoch": 6}


@dataclass(frozen=True)
class RuleContext:
    procs_per_node: int
    steps: int
    global_batch: int | None
    models: Mapping[str, Model]
    configs: Mapping[str, UserConfig] = field(default_factory=dict)

    def procs(self, axes: Axes) -> int:
        return procs(axes, self.procs_per_node)

    def shares(self, axes: Axes) -> int:
        """How many micro-batches make one global batch."""
        replicas = 1 if axes["parallel"] in _SPLIT_TENSORS else int(axes["nodes"]) * self.procs(axes)
        return replicas * int(axes["grad_accum"])


class Rule(Protocol):
    def __call__(self, axes: Axes, setting: RuleContext) -> str | None: ...


RULES: list[Rule] = []


def why_not(axes: Axes, setting: RuleContext) -> str | None:
    return next(filter(None, (rule(axes, setting) for rule in RULES)), None)


def _rule(check: Rule) -> Rule:
    RULES.append(check)
    return check


@_rule
def _hpz(axes: Axes, setting: RuleContext) -> str | None:
    hpz = int(axes["hpz"])
    if hpz == 1:
        return None
    if axes["zero_stage"] != 3:
        return f"hpz={hpz} does nothing at zero_stage={axes['zero_stage']}. hpZ needs stage 3."
    ranks = int(axes["nodes"]) * setting.procs(axes)
    if ranks == 1:
        return f"hpz={hpz} needs {hpz} ranks, and the cell has 1. Raise nodes or procs_per_node, or use device=cpu."
    if ranks % hpz:
        divisors = listing((size for size in range(1, min(ranks, _MOST_LISTED) + 1) if ranks % size == 0), "or")
        shape = f"nodes={axes['nodes']} x procs_per_node={setting.procs(axes)}"
        return f"matrix.hpz={hpz} does not divide the {ranks} ranks of {shape}. Use {divisors}."
    return None


@_rule
def _offload(axes: Axes, setting: RuleContext) -> str | None:
    offload = axes["offload"]
    if offload in ("param", "all", "nvme") and axes["zero_stage"] != 3:
        return f"offload={offload} moves parameters, which stage {axes['zero_stage']} does not shard. It needs stage 3."
    if offload != "none" and axes["zero_stage"] == 0:
        return f"offload={offload} does nothing at zero_stage=0. It needs stage 1 or higher."
    return None


@_rule
def _quantize(axes: Axes, setting: RuleContext) -> str | None:
    if axes["quantize"] != "none" and axes["zero_stage"] != 3:
        return f"quantize={axes['quantize']} needs zero_stage=3."
    return None


@_rule
def _parallel_drivers(axes: Axes, setting: RuleContext) -> str | None:
    parallel = str(axes["parallel"])
    if parallel != "zero" and axes["driver"] not in _DRIVERS_OF[parallel]:
        return f"parallel={parallel} is run only by driver={listing(_DRIVERS_OF[parallel], 'or')}."
    return None


@_rule
def _without_deepspeed(axes: Axes, setting: RuleContext) -> str | None:
    parallel = axes["parallel"]
    if parallel not in WITHOUT_DEEPSPEED:
        return None
    for name, allowed in (("zero_stage", (0,)), ("optimizer", ("adamw", "sgd")), ("precision", ("fp32", "bf16"))):
        if axes[name] not in allowed:
            return f"{name}={axes[name]} needs DeepSpeed, which parallel={parallel} does not use."
    if axes["schedule"] == "own":
        return f"schedule=own needs DeepSpeed, which parallel={parallel} does not use."
    return None


@_rule
def _accumulation_type(axes: Axes, setting: RuleContext) -> str | None:
    """Whatever else DeepSpeed refuses, the worker learns from the stack. So it does of a config that is saved so."""
    config = setting.configs.get(str(axes["ds_config"]))
    dtype = keys.given(config.content, "data_types.grad_accum_dtype") if config else None
    if config is None or dtype is None or axes["zero_stage"] != 0 or axes["parallel"] in WITHOUT_DEEPSPEED:
        return None
    saved = user_axes.axes_of(config)
    if str(dtype).lower() == axes["precision"] or (saved["zero_stage"], saved["precision"]) == (0, axes["precision"]):
        return None
    return (
        f"{CONFIG_REFUSED} the grad_accum_dtype {dtype} of {config.path.name} at zero_stage=0 in "
        f"{axes['precision']}. Use a higher stage."
    )


@_rule
def _split_tensors(axes: Axes, setting: RuleContext) -> str | None:
    parallel, ranks = axes["parallel"], setting.procs(axes)
    if parallel not in _SPLIT_TENSORS:
        return None
    if axes["nodes"] != 1 or ranks == 1:
        return f"parallel={parallel} splits the model over the ranks of one node. It needs nodes=1, and several ranks."
    if axes["adapter"] != "none":
        return f"parallel={parallel} is not run with an adapter."
    if parallel == "autotp" and (axes["zero_stage"] == 3 or axes["scenario"] == "export"):
        return "parallel=autotp is run at stages 0 to 2, and is not exported."
    config = setting.models[str(axes["model"])].config
    if config.get("num_local_experts"):
        return f"parallel={parallel} is not run on a mixture of experts, which expert parallelism splits."
    for key in ("num_key_value_heads", "num_attention_heads", "intermediate_size", "vocab_size"):
        if config.get(key, ranks) % ranks:
            return f"parallel={parallel} cannot split {key}={config[key]} of {axes['model']} over {ranks} ranks."
    return None


@_rule
def _init(axes: Axes, setting: RuleContext) -> str | None:
    if axes["scenario"] == "command":
        return None
    if not SCENARIOS[str(axes["scenario"])].trains and (axes["parallel"] != "zero" or axes["adapter"] != "none"):
        return f"scenario={axes['scenario']} builds the bare model under DeepSpeed. It needs parallel=zero, no adapter."
    if not SCENARIOS[str(axes["scenario"])].trains and str(axes["driver"]).startswith("engine_"):
        return f"driver={axes['driver']} differs from engine only in training, which scenario={axes['scenario']} lacks."
    return None


@_rule
def _two_models(axes: Axes, setting: RuleContext) -> str | None:
    if axes["scenario"] == "two_models" and axes["parallel"] != "zero":
        return "scenario=two_models is about two ZeRO engines in one process. It needs parallel=zero."
    return None


@_rule
def _network(axes: Axes, setting: RuleContext) -> str | None:
    if axes["scenario"] == "network" and int(axes["nodes"]) * setting.procs(axes) == 1:
        return "scenario=network needs at least two ranks."
    return None


@_rule
def _resume(axes: Axes, setting: RuleContext) -> str | None:
    start = str(axes["resume_from"])
    if axes["scenario"] != "resume":
        return None if start == "step" else f"resume_from={start} does nothing without scenario=resume."
    if setting.steps < _FEWEST_STEPS_TO_RESUME[start]:
        return f"resume_from={start} needs at least steps={_FEWEST_STEPS_TO_RESUME[start]}."
    if start == "epoch" and axes["driver"] not in ("trainer", "accelerate"):
        return "resume_from=epoch needs a driver that has a data loader: trainer or accelerate."
    if start != "universal":
        return None
    if not str(axes["driver"]).startswith("engine") or axes["parallel"] != "zero" or axes["zero_stage"] == 0:
        return "resume_from=universal needs the DeepSpeed engine, at stage 1 or higher."
    if axes["optimizer"] == "sgd":
        return "resume_from=universal needs Adam, since DeepSpeed converts no other optimizer's state."
    if setting.procs(axes) % 2 or (int(axes["nodes"]) * setting.procs(axes) // 2) % int(axes["hpz"]):
        return "resume_from=universal halves each node's ranks. That needs an even count, whose half hpz divides."
    return None


@_rule
def _global_batch(axes: Axes, setting: RuleContext) -> str | None:
    if setting.global_batch is None or setting.global_batch % setting.shares(axes) == 0:
        return None
    if axes["scaling"] == "weak" and setting.global_batch * int(axes["nodes"]) % setting.shares(axes) == 0:
        return None
    return (
        f"global_batch={setting.global_batch} does not split over nodes={axes['nodes']} x procs_per_node="
        f"{setting.procs(axes)} x grad_accum={axes['grad_accum']}. Use a multiple of {setting.shares(axes)}."
    )
