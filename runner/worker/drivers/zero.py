"""What the drivers share when DeepSpeed is underneath."""

from __future__ import annotations

import copy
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
        config["checkpoint"] = {"load_universal": True}
    return config


def observe(engine: Any, observer: TrainingObserver, context: Context, spec: TrainingSpec, world_size: int) -> None:
    """Tells the observer that the engine is loaded, and has the engine call `before_update`.

    Under Trainer and accelerate the engine steps inside `backward`, so its `step` is the one place to do that.
    """
    original_step = engine.step
    original_load_checkpoint = engine.load_checkpoint

    def report_loaded() -> None:
        state = checked_reader(engine, context)
        if spec.parallel == "autotp":
            state = SplitReader(state, recipe.whole_shapes(spec))
        observer.loaded(state, world_size)

    def load_checkpoint(*arguments: Any, **options: Any) -> Any:
        loaded = original_load_checkpoint(*arguments, **options)
        report_loaded()  # a checkpoint can break a reader that was right until then
        return loaded

    def step(*arguments: Any, **options: Any) -> Any:
        if engine.is_gradient_accumulation_boundary():
            observer.before_update()
        return original_step(*arguments, **options)

    report_loaded()
    observer.configured(engine)
    engine.step = step
    engine.load_checkpoint = load_checkpoint


def load_frozen(context: Context, spec: TrainingSpec) -> Any:
    """A second model, as preference trainers load it: an engine with no optimizer, sharded only at stage 3."""
    config = {key: value for key, value in set_up(context, spec).items() if key not in ("optimizer", "scheduler")}
    config["zero_optimization"].pop("offload_optimizer", None)
    if config["zero_optimization"]["stage"] != 3:
        config["zero_optimization"] = {"stage": 0}
    engine, *_ = deepspeed.initialize(model=recipe.load_base_model(spec), config=config)
    engine.eval()
    return engine
