"""Combinations that cannot work, or that mean nothing, on any stack.

Each rule reads only the axes that it must, since the covering array repairs a point by changing one that was read.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from runner.dsconfig import keys
from runner.dsconfig.reader import UserConfig
from runner.formatting import listing
from runner.plan import feature_rules, model_config
from runner.plan.axes import OFFLOADS_PARAMETERS, PEFT_OPTIMIZERS, WITHOUT_DEEPSPEED, Axes, ranks_per_node
from runner.plan.cell_config import user_axes
from runner.plan.models import Model
from runner.protocol import parallelism
from runner.protocol.drivers import ON_TRL
from runner.protocol.messages import CONFIG_REFUSED
from runner.protocol.scenarios import SCENARIOS

_MAX_SUGGESTED_HPZ = 4096
_QUANTIZED_TOGETHER = 8
_TENSOR_PARALLEL = parallelism.ONE_REPLICA
_SUPPORTED_DRIVERS = {
    "ddp": ("engine", "trainer", "accelerate", *ON_TRL),
    "fsdp": ("engine", "trainer", "accelerate", *ON_TRL),
    "fsdp2": ("engine", "trainer", "accelerate", *ON_TRL),
}  # any other strategy but `zero` has only `engine`
_MIN_STEPS_TO_RESUME = {"step": 4, "universal": 4, "epoch": 6}


@dataclass(frozen=True)
class RuleContext:
    """What the rules need to know of a run, beside a point's axes."""

    procs_per_node: int  # for a point that does not set that axis
    steps: int
    global_batch: int | None  # None if the planner chooses it
    models: Mapping[str, Model]
    configs: Mapping[str, UserConfig] = field(default_factory=dict)

    def ranks_per_node(self, axes: Axes) -> int:
        """Counts the ranks on each node of a point.

        Unless the point says how many, tensor parallelism takes the most ranks over which its model can be split.
        """
        ranks = ranks_per_node(axes, self.procs_per_node)
        if ranks > 2 and axes["procs_per_node"] == "default" and axes["parallel"] in _TENSOR_PARALLEL:
            config = self.models[str(axes["model"])].known_config()
            return next((fewer for fewer in range(ranks, 1, -1) if not _size_that_cannot_split(config, fewer)), ranks)
        return ranks

    def world_size(self, axes: Axes) -> int:
        """Counts the ranks of a point, over all its nodes."""
        return int(axes["nodes"]) * self.ranks_per_node(axes)

    def micro_batches_per_step(self, axes: Axes) -> int:
        """Counts the micro-batches that make one global batch, over all ranks."""
        return parallelism.replicas(str(axes["parallel"]), self.world_size(axes)) * int(axes["grad_accum"])


class Rule(Protocol):
    """Returns the reason why a point is invalid, or None if this rule allows it."""

    def __call__(self, axes: Axes, context: RuleContext) -> str | None: ...


RULES: list[Rule] = []


def why_invalid(axes: Axes, context: RuleContext) -> str | None:
    """Returns the reason of the first rule that a point breaks, or None for a valid point."""
    for rule in RULES:
        if reason := rule(axes, context):
            return reason
    return None


def _rule(check: Rule) -> Rule:
    RULES.append(check)
    return check


@_rule
def _hpz(axes: Axes, context: RuleContext) -> str | None:
    hpz = int(axes["hpz"])
    if hpz == 1:
        return None
    if axes["zero_stage"] != 3:
        return f"hpz={hpz} does nothing at zero_stage={axes['zero_stage']}. hpZ needs stage 3."
    ranks = context.world_size(axes)
    if ranks == 1:
        return f"hpz={hpz} needs {hpz} ranks, and the cell has 1. Raise nodes or procs_per_node, or use device=cpu."
    if ranks % hpz:
        divisors = listing((size for size in range(1, min(ranks, _MAX_SUGGESTED_HPZ) + 1) if ranks % size == 0), "or")
        shape = f"nodes={axes['nodes']} x procs_per_node={context.ranks_per_node(axes)}"
        return f"matrix.hpz={hpz} does not divide the {ranks} ranks of {shape}. Use {divisors}."
    return None


@_rule
def _offload(axes: Axes, context: RuleContext) -> str | None:
    offload = axes["offload"]
    if offload in OFFLOADS_PARAMETERS and axes["zero_stage"] != 3:
        return f"offload={offload} moves parameters, which stage {axes['zero_stage']} does not shard. It needs stage 3."
    if offload != "none" and axes["zero_stage"] == 0:
        return f"offload={offload} does nothing at zero_stage=0. It needs stage 1 or higher."
    return None


@_rule
def _quantize(axes: Axes, context: RuleContext) -> str | None:
    quantize = axes["quantize"]
    if quantize == "none":
        return None
    if axes["zero_stage"] != 3:
        return f"quantize={quantize} needs zero_stage=3."
    config = context.configs.get(str(axes["ds_config"]))
    if config and user_axes.from_config(config)["quantize"] == quantize:  # it is the user's job, as they run it
        return None
    if quantize == "gradients" and axes["nodes"] == 1:
        return "quantize=gradients does nothing on one node, where DeepSpeed skips it. It needs nodes=2 or more."
    if quantize == "weights":
        width = context.models[str(axes["model"])].known_config().get("hidden_size")
        ranks = context.world_size(axes)
        if isinstance(width, int) and width % (_QUANTIZED_TOGETHER * ranks):
            return (
                f"quantize=weights needs shards of a multiple of {_QUANTIZED_TOGETHER} weights, which "
                f"hidden_size={width} of {axes['model']} does not give on {ranks} ranks."
            )
    return None


@_rule
def _flash_attention(axes: Axes, context: RuleContext) -> str | None:
    if axes["attention"] == "flash" and axes["precision"] == "fp32":
        return "attention=flash has no fp32 kernel. It needs precision=bf16 or fp16."
    return None


@_rule
def _router_loss(axes: Axes, context: RuleContext) -> str | None:
    if axes["router_loss"] == "default" or axes["scenario"] == "command":
        return None
    if model_config.lacks_experts(context.models[str(axes["model"])].known_config()):
        return f"router_loss={axes['router_loss']} needs a mixture of experts, and {axes['model']} has no experts."
    if not SCENARIOS[str(axes["scenario"])].trains:
        return f"router_loss={axes['router_loss']} does nothing in scenario={axes['scenario']}, which has no loss."
    return None


@_rule
def _overlap_comm(axes: Axes, context: RuleContext) -> str | None:
    if axes["overlap_comm"] != "default" and axes["zero_stage"] == 0:
        return f"overlap_comm={axes['overlap_comm']} does nothing at zero_stage=0. It needs stage 1 or higher."
    return None


@_rule
def _production(axes: Axes, context: RuleContext) -> str | None:
    if axes["run_as"] != "production" or axes["scenario"] == "command":
        return None
    scenario = SCENARIOS[str(axes["scenario"])]
    if not scenario.trains or scenario.second_phase:
        return f"scenario={axes['scenario']} is judged by the probes. It needs run_as=probed."
    return None


@_rule
def _parallel_drivers(axes: Axes, context: RuleContext) -> str | None:
    parallel = str(axes["parallel"])
    drivers = _SUPPORTED_DRIVERS.get(parallel, ("engine",))
    if parallel != "zero" and axes["driver"] not in drivers:
        return f"parallel={parallel} is run only by driver={listing(drivers, 'or')}."
    return None


@_rule
def _without_deepspeed(axes: Axes, context: RuleContext) -> str | None:
    parallel = axes["parallel"]
    if parallel not in WITHOUT_DEEPSPEED:
        return None
    allowed_values = {
        "zero_stage": (0,),
        "optimizer": ("adamw", "sgd", *PEFT_OPTIMIZERS),
        "precision": ("fp32", "bf16"),
        "checkpointing": ("none", "non_reentrant", "reentrant"),
    }
    for name, allowed in allowed_values.items():
        if axes[name] not in allowed:
            return f"{name}={axes[name]} needs DeepSpeed, which parallel={parallel} does not use."
    if axes["schedule"] == "own":
        return f"schedule=own needs DeepSpeed, which parallel={parallel} does not use."
    return None


@_rule
def _grad_accum_dtype(axes: Axes, context: RuleContext) -> str | None:
    """Refuses a config's grad_accum_dtype if a sweep has moved the config to stage 0 in another precision.

    The worker learns of DeepSpeed's other refusals from the stack, and of this one for a config that was saved so.
    """
    config = context.configs.get(str(axes["ds_config"]))
    if config is None:
        return None
    dtype = keys.get_explicit(config.content, "data_types.grad_accum_dtype")
    if dtype is None or axes["zero_stage"] != 0 or axes["parallel"] in WITHOUT_DEEPSPEED:
        return None
    saved = user_axes.from_config(config)
    is_as_saved = saved["zero_stage"] == 0 and saved["precision"] == axes["precision"]
    if str(dtype).lower() == axes["precision"] or is_as_saved:
        return None
    return (
        f"{CONFIG_REFUSED} the grad_accum_dtype {dtype} of {config.path.name} at zero_stage=0 in "
        f"{axes['precision']}. Use a higher stage."
    )


@_rule
def _tensor_parallel(axes: Axes, context: RuleContext) -> str | None:
    parallel = axes["parallel"]
    ranks = context.ranks_per_node(axes)
    if parallel not in _TENSOR_PARALLEL:
        return None
    if axes["nodes"] != 1 or ranks == 1:
        return f"parallel={parallel} splits the model over the ranks of one node. It needs nodes=1, and several ranks."
    if axes["adapter"] != "none":
        return f"parallel={parallel} is not run with an adapter."
    if parallel == "autotp" and (axes["zero_stage"] == 3 or axes["scenario"] == "export"):
        return "parallel=autotp is run at stages 0 to 2, and is not exported."
    config = context.models[str(axes["model"])].known_config()
    if config.get("num_local_experts"):
        return f"parallel={parallel} is not run on a mixture of experts, which expert parallelism splits."
    if key := _size_that_cannot_split(config, ranks):
        return f"parallel={parallel} cannot split {key}={config[key]} of {axes['model']} over {ranks} ranks."
    return None


def _size_that_cannot_split(config: Mapping[str, Any], ranks: int) -> str | None:
    """Finds the key of a model's config whose value tensor parallelism must divide among the ranks, and cannot."""
    for key in ("num_key_value_heads", "num_attention_heads", "intermediate_size", "vocab_size"):
        if isinstance(config.get(key), int) and config[key] % ranks:
            return key
    return None


@_rule
def _scenario_without_training(axes: Axes, context: RuleContext) -> str | None:
    scenario = str(axes["scenario"])
    if scenario == "command" or SCENARIOS[scenario].trains:
        return None
    if axes["parallel"] != "zero" or axes["adapter"] != "none":
        return f"scenario={scenario} builds the bare model under DeepSpeed. It needs parallel=zero, no adapter."
    if str(axes["driver"]).startswith("engine_"):
        return f"driver={axes['driver']} differs from engine only in training, which scenario={scenario} lacks."
    return None


@_rule
def _two_models(axes: Axes, context: RuleContext) -> str | None:
    if axes["scenario"] == "two_models" and axes["parallel"] != "zero":
        return "scenario=two_models is about two ZeRO engines in one process. It needs parallel=zero."
    return None


@_rule
def _network(axes: Axes, context: RuleContext) -> str | None:
    if axes["scenario"] == "network" and context.world_size(axes) == 1:
        return "scenario=network needs at least two ranks."
    return None


@_rule
def _resume(axes: Axes, context: RuleContext) -> str | None:
    resume_from = str(axes["resume_from"])
    if axes["scenario"] != "resume":
        return None if resume_from == "step" else f"resume_from={resume_from} does nothing without scenario=resume."
    if context.steps < _MIN_STEPS_TO_RESUME[resume_from]:
        return f"resume_from={resume_from} needs at least steps={_MIN_STEPS_TO_RESUME[resume_from]}."
    if resume_from == "epoch" and axes["driver"] not in ("trainer", "accelerate"):
        return "resume_from=epoch needs a driver that has a data loader: trainer or accelerate."
    if resume_from != "universal":
        return None
    if axes["parallel"] == "autoep" and context.world_size(axes) % (2 * parallelism.EXPERT_SHARDS):
        return "resume_from=universal halves the ranks, so with parallel=autoep it needs a multiple of 4."
    converts = axes["parallel"] in ("zero", "autoep") and axes["zero_stage"] != 0
    if not str(axes["driver"]).startswith("engine") or not converts:
        return "resume_from=universal needs the DeepSpeed engine, at stage 1 or higher."
    if axes["optimizer"] == "sgd":
        return "resume_from=universal needs Adam, since DeepSpeed converts no other optimizer's state."
    if context.ranks_per_node(axes) % 2 or (context.world_size(axes) // 2) % int(axes["hpz"]):
        return "resume_from=universal halves each node's ranks. That needs an even count, whose half hpz divides."
    return None


@_rule
def _global_batch(axes: Axes, context: RuleContext) -> str | None:
    if context.global_batch is None:
        return None
    micro_batches = context.micro_batches_per_step(axes)
    if context.global_batch % micro_batches == 0:
        return None
    if axes["scaling"] == "weak" and context.global_batch * int(axes["nodes"]) % micro_batches == 0:
        return None
    return (
        f"global_batch={context.global_batch} does not split over nodes={axes['nodes']} x procs_per_node="
        f"{context.ranks_per_node(axes)} x grad_accum={axes['grad_accum']}. Use a multiple of {micro_batches}."
    )


@_rule
def _features(axes: Axes, context: RuleContext) -> str | None:
    if axes["scenario"] == "command":
        return None
    return feature_rules.why_invalid(axes, context.steps, lambda: context.world_size(axes), context.models)
