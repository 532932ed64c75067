"""What the drivers share when DeepSpeed is underneath."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import deepspeed

from ...protocol import auto_sizes
from ...protocol.task_specs import TrainingSpec
from ..compat import patches, support
from ..context import Context
from ..inputs.row_format import setting
from ..recording.observer import TrainingObserver
from ..shrink.widths import HIDDEN_KEYS
from ..state.partition_reader import checked_reader
from ..state.reader import StateReader
from ..state.split_reader import SplitReader
from . import recipe


def set_up(context: Context, spec: TrainingSpec) -> dict[str, Any]:
    """Joins the process group, and returns a copy of the cell's config that fits this phase's ranks.

    Call it before anything else of DeepSpeed's. Raises `UnsupportedError` if this DeepSpeed cannot run the config.
    """
    patches.apply(context.device)
    support.require_of_deepspeed(spec)
    deepspeed.init_distributed(context.placement.backend)  # on the CPU, accelerate leaves this out
    config: dict[str, Any] = copy.deepcopy(spec.ds_config or {})
    config["train_micro_batch_size_per_gpu"] = spec.micro_batch
    zero = config["zero_optimization"]
    for key in [key for key, value in zero.items() if value == "auto"]:
        zero[key] = auto_sizes.of(setting(recipe.load_config(spec), *HIDDEN_KEYS))[key]
    context.place_nvme(config)
    if spec.resume_from == "universal" and context.phase > 1:
        config["checkpoint"] = config.get("checkpoint", {}) | {"load_universal": True}
    return config


def observe(
    engine: Any,
    observer: TrainingObserver,
    context: Context,
    spec: TrainingSpec,
    world_size: int,
    renamed: Callable[[StateReader], StateReader] = lambda state: state,
) -> None:
    """Tells the observer that the engine is loaded, and has the engine call `before_update`.

    `renamed` is for an engine whose parameters are not those of the model that was loaded.
    """
    original_load_checkpoint = engine.load_checkpoint

    def load_checkpoint(*arguments: Any, **options: Any) -> Any:
        loaded = original_load_checkpoint(*arguments, **options)
        state = renamed(_reader(engine, context, spec))  # a checkpoint can break a reader that was right until then
        if context.phase == 1:  # a loop loads what it has just saved
            observer.replaced(state)
        else:
            observer.loaded(state, world_size)
        return loaded

    observer.loaded(renamed(_reader(engine, context, spec)), world_size)
    observer.configured(engine)
    _report_updates(engine, observer)
    engine.load_checkpoint = load_checkpoint


def observe_in_place_of_the_last(engine: Any, observer: TrainingObserver, context: Context, spec: TrainingSpec) -> None:
    """For an engine that goes on where another stopped."""
    observer.replaced(_reader(engine, context, spec))
    _report_updates(engine, observer)


def _reader(engine: Any, context: Context, spec: TrainingSpec) -> StateReader:
    state = checked_reader(engine, context)
    return SplitReader(state, recipe.whole_shapes(spec)) if spec.parallel == "autotp" else state


def _report_updates(engine: Any, observer: TrainingObserver) -> None:
    """Under Trainer and accelerate the engine steps inside `backward`, so only it can say when.

    A pipeline never calls `step`, and an engine that does not count micro-batches reduces the gradients inside it.
    """
    goes_by_step = not engine.pipeline_parallelism and engine.config.get("managed_gradient_accumulation", True)
    name = "step" if goes_by_step else "_take_model_step"
    original = getattr(engine, name)

    def report_and_step(*arguments: Any, **options: Any) -> Any:
        if not goes_by_step or engine.is_gradient_accumulation_boundary():
            observer.before_update()
        return original(*arguments, **options)

    setattr(engine, name, report_and_step)


def load_frozen(context: Context, spec: TrainingSpec) -> Any:
    """A second model, as preference trainers load it: an engine with no optimizer, sharded only at stage 3."""
    config = {key: value for key, value in set_up(context, spec).items() if key not in ("optimizer", "scheduler")}
    config["zero_optimization"].pop("offload_optimizer", None)
    if config["zero_optimization"]["stage"] != 3:
        config["zero_optimization"] = {"stage": 0}
    engine, *_ = deepspeed.initialize(model=recipe.load_base_model(spec), config=config)
    engine.eval()
    return engine
