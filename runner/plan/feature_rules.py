"""The rules for loop patterns, libraries' options, TRL, peft's methods and DeepSpeed's subsystems.

Each returns why a point is invalid, or None. Like those in rules.py, each reads only the axes that it must.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from runner.dsconfig.reader import NO_CONFIG
from runner.formatting import listing
from runner.plan import model_config, options
from runner.plan.axes import PEFT_OPTIMIZERS, WITHOUT_DEEPSPEED, Axes
from runner.plan.models import Model
from runner.protocol import parallelism
from runner.protocol.drivers import ON_TRAINER, ON_TRL
from runner.protocol.loops import LOOPS
from runner.protocol.scenarios import SCENARIOS

_FEWEST_STEPS_OF_A_LOOP = 4  # some act only in the third, or in a second epoch
# By subsystem, the values that it takes on the axes where it does not take all.
_SUBSYSTEMS: dict[str, dict[str, tuple[int | str, ...]]] = {
    "pipeline": {
        "zero_stage": (0, 1),
        "rows": ("even",),
        "attention": ("sdpa",),
        "checkpointing": ("none", "deepspeed"),
    },
    "ulysses": {"zero_stage": (1, 2, 3), "rows": ("even",), "attention": ("sdpa", "flash")},
    "autoep": {"router_loss": ("default", "false")},
    "moe": {"zero_stage": (0, 1, 2), "router_loss": ("default", "false")},
}
_OF_ANY_SUBSYSTEM: dict[str, tuple[int | str, ...]] = {
    "scenario": ("train", "resume"),
    "adapter": ("none",),
    "loop": ("plain",),
}
_OF_TRL: dict[str, tuple[int | str, ...]] = {
    "scenario": ("train", "resume", "export"),
    "rows": ("even", "padded"),
    "router_loss": ("default", "false"),
}


def why_invalid(axes: Axes, steps: int, world_size: Callable[[], int], models: Mapping[str, Model]) -> str | None:
    """The reason of the first of these rules that the point breaks."""
    return _loop(axes, steps) or _options(axes) or _trl(axes) or _peft(axes) or _subsystem(axes, world_size, models)


def _outside(axes: Axes, subject: str, allowed_values: Mapping[str, tuple[int | str, ...]]) -> str | None:
    for name, allowed in allowed_values.items():
        if axes[name] not in allowed:
            return f"{subject} is not run with {name}={axes[name]}. It needs {name}={listing(allowed, 'or')}."
    return None


def _loop(axes: Axes, steps: int) -> str | None:
    name = str(axes["loop"])
    if name == "plain":
        return None
    loop = LOOPS[name]
    subject = f"loop={name}"
    if not SCENARIOS[str(axes["scenario"])].trains:
        return f"{subject} does nothing in scenario={axes['scenario']}, which does not train."
    if steps < _FEWEST_STEPS_OF_A_LOOP:
        return f"{subject} needs at least steps={_FEWEST_STEPS_OF_A_LOOP}."
    if name == "group_rates" and "ds.optimizer.type" in axes:
        return f"{subject} needs the script's own optimizer, since that of a config has one parameter group."
    if name == "plugin_arguments" and (axes["ds_config"] != NO_CONFIG or options.of(axes, "ds")):
        return f"{subject} has accelerate write DeepSpeed's config, so it takes no ds_config= and no matrix.ds.*."
    if loop.needs_accumulation and int(axes["grad_accum"]) % 2:
        return f"{subject} needs an even grad_accum."
    allowed: dict[str, tuple[int | str, ...]] = {"driver": loop.drivers, "resume_from": ("step", "universal")}
    if loop.stages:
        allowed |= {"parallel": ("zero",), "zero_stage": loop.stages}
    else:
        allowed["parallel"] = ("zero", "ddp", "fsdp", "fsdp2")
    allowed.update(loop.only_with)
    if name == "uneven_epochs" and axes["driver"] == "engine":
        allowed["parallel"] = ("zero",)
    return _outside(axes, subject, allowed)


def _options(axes: Axes) -> str | None:
    for name in filter(options.is_option, list(axes)):
        if axes[name] == options.DEFAULT:
            continue
        library = name.partition(".")[0]
        if library == "ds" and axes["parallel"] in WITHOUT_DEEPSPEED:
            return f"{name} needs DeepSpeed, which parallel={axes['parallel']} does not use."
        if name.startswith("ds.optimizer") and axes["optimizer"] not in ("adamw", "own"):
            return f"{name} would replace optimizer={axes['optimizer']}."
        if library == "trainer" and axes["driver"] not in ON_TRAINER:
            return f"{name} needs driver={listing(ON_TRAINER, 'or')}."
        if library == "peft" and axes["adapter"] == "none":
            return f"{name} needs an adapter, such as adapter=lora."
    return None


def _trl(axes: Axes) -> str | None:
    return _outside(axes, f"driver={axes['driver']}", _OF_TRL) if axes["driver"] in ON_TRL else None


def _peft(axes: Axes) -> str | None:
    optimizer = axes["optimizer"]
    if optimizer in PEFT_OPTIMIZERS:
        allowed: dict[str, tuple[int | str, ...]] = {"adapter": ("lora", "qlora")}
        if optimizer == "lorafa":  # it freezes half of the adapter, and needs each weight's own shape
            allowed |= {"parallel": ("ddp",), "driver": ("accelerate",)}
        return _outside(axes, f"optimizer={optimizer}", allowed)
    if axes["adapter"] == "p_tuning" and axes["scenario"] == "export":
        return "adapter=p_tuning is not exported, since peft saves its prompt and not its weights."
    if (
        axes["adapter"] in ("prefix_tuning", "prompt_tuning")
        and axes["scenario"] == "export"
        and axes["zero_stage"] == 3
    ):
        return (
            f"adapter={axes['adapter']} is not exported at stage 3, where peft would run its prompt on one rank alone."
        )
    return None


def _subsystem(axes: Axes, world_size: Callable[[], int], models: Mapping[str, Model]) -> str | None:
    parallel = str(axes["parallel"])
    if parallel not in _SUBSYSTEMS:
        return None
    if reason := _outside(axes, f"parallel={parallel}", _OF_ANY_SUBSYSTEM | _SUBSYSTEMS[parallel]):
        return reason
    parts = parallelism.PIPELINE_STAGES if parallel == "pipeline" else parallelism.EXPERT_SHARDS
    if parallel != "ulysses" and world_size() % parts:
        return f"parallel={parallel} splits the model in {parts}, so it needs a multiple of {parts} ranks."
    if parallel in ("autoep", "moe") and model_config.lacks_experts(models[str(axes["model"])].known_config()):
        return f"parallel={parallel} needs a mixture of experts, and {axes['model']} has no experts."
    return None
