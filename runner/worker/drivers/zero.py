"""What the drivers share when DeepSpeed is underneath."""

from __future__ import annotations

import copy
from typing import Any

import deepspeed

from ...protocol import auto_sizes
from ...protocol.task_specs import TrainingSpec
from .. import devices
from ..compat import patches, support
from ..context import Context
from ..probes.probe_runner import ProbeRunner
from ..state.partition_reader import checked_reader
from ..state.split_reader import SplitReader
from . import recipe


def config(context: Context, spec: TrainingSpec) -> dict[str, Any]:
    """A copy of the cell's config that fits this phase's ranks. Call it before anything else of DeepSpeed's."""
    patches.apply(context.device)
    support.require_of_deepspeed(spec)
    deepspeed.init_distributed(devices.backend(context.device))  # on the CPU, accelerate leaves this out
    fitted: dict[str, Any] = copy.deepcopy(spec.ds_config or {})
    fitted["train_micro_batch_size_per_gpu"] = spec.micro_batch
    for key in [key for key, value in fitted["zero_optimization"].items() if value == "auto"]:
        fitted["zero_optimization"][key] = auto_sizes.of(recipe.load_config(spec).hidden_size)[key]
    context.place_nvme(fitted)
    if spec.resume_from == "universal" and context.phase > 1:
        fitted["checkpoint"] = {"load_universal": True}
    return fitted


def watch(engine: Any, probes: ProbeRunner, context: Context, spec: TrainingSpec, world_size: int) -> None:
    """Under Trainer and accelerate the engine steps inside `backward`, so its `step` is the one place to look."""
    step, load_checkpoint = engine.step, engine.load_checkpoint

    def choose_view() -> None:
        state_reader = checked_reader(engine, context)
        probes.loaded(
            SplitReader(state_reader, recipe.whole_shapes(spec)) if spec.parallel == "autotp" else state_reader,
            world_size,
        )

    def watched_load(*arguments: Any, **options: Any) -> Any:
        loaded = load_checkpoint(*arguments, **options)
        choose_view()  # a checkpoint can break a reader that was right until then
        return loaded

    def watched_step(*arguments: Any, **options: Any) -> Any:
        if engine.is_gradient_accumulation_boundary():
            probes.before_update()
        return step(*arguments, **options)

    choose_view()
    probes.configured(engine)
    engine.step, engine.load_checkpoint = watched_step, watched_load


def load_frozen(context: Context, spec: TrainingSpec) -> Any:
    """As preference trainers do: an engine with no optimizer, sharded only at stage 3."""
    frozen = {key: value for key, value in config(context, spec).items() if key not in ("optimizer", "scheduler")}
    frozen["zero_optimization"].pop("offload_optimizer", None)
    if frozen["zero_optimization"]["stage"] != 3:
        frozen["zero_optimization"] = {"stage": 0}
    engine, *_ = deepspeed.initialize(model=recipe.load_base_model(spec), config=frozen)
    engine.eval()
    return engine
