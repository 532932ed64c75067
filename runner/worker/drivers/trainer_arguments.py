"""The arguments of Trainer, and of TRL's trainers."""

from __future__ import annotations

import inspect
from typing import Any

from ...protocol.messages import HAS_NO_KEY
from ...protocol.task_specs import TrainingSpec
from ..compat import transformers_api
from ..context import Context
from ..errors import UnsupportedError
from ..inputs.rows import Rows
from ..objectives import router_loss
from . import recipe, zero


def build(arguments_class: Any, context: Context, spec: TrainingSpec, rows: Rows) -> Any:
    """Raises `UnsupportedError` if the class lacks one of the cell's options."""
    known = inspect.signature(arguments_class).parameters
    if unknown := sorted(spec.trainer_options.keys() - known.keys()):
        raise UnsupportedError(f"this {arguments_class.__name__} {HAS_NO_KEY} {unknown[0]}")
    values = _of_any_cell(context, spec, rows)
    if spec.defaults == "recipe":
        values |= {name: value for name, value in _of_the_recipe(context, spec).items() if name in known}
    if "router_aux_loss_coef" in known and not _reference_has_a_router_loss(spec):
        values["router_aux_loss_coef"] = 0.0  # or TRL would add one to any mixture of experts
    if spec.parallel in ("fsdp", "fsdp2"):
        values |= transformers_api.fsdp_arguments(2 if spec.parallel == "fsdp2" else 1, context.placement.on_gpus)
    for name, value in spec.trainer_options.items():
        values[name] = values.get(name, {}) | value if isinstance(value, dict) else value
    arguments = arguments_class(**values)
    if {"optimizer", "scheduler"} & {*(spec.ds_config or {})}:  # the user's values stand, whatever ours are
        integration = arguments.hf_deepspeed_config
        integration.mismatches = []
        integration.fill_match = integration.fill_only
    return arguments


def _reference_has_a_router_loss(spec: TrainingSpec) -> bool:
    return spec.trl != "dpo" and router_loss.is_asked_for(recipe.load_config(spec))


def _of_any_cell(context: Context, spec: TrainingSpec, rows: Rows) -> dict[str, Any]:
    return {
        "output_dir": str(context.scratch),
        "deepspeed": zero.set_up(context, spec) if spec.parallel == "zero" else None,
        "use_cpu": not context.placement.on_gpus,  # without it, each rank silently trains alone
        "max_steps": spec.steps,
        "per_device_train_batch_size": spec.micro_batch,
        "per_device_eval_batch_size": spec.micro_batch,
        "gradient_accumulation_steps": rows.accumulation,
        "bf16": spec.precision == "bf16",
        "fp16": spec.precision == "fp16",
        "learning_rate": spec.lr,
        "max_grad_norm": spec.max_grad_norm,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,  # or a NaN is logged as 0
        "report_to": [],  # or it would log to any service whose package is installed
        "disable_tqdm": True,
    }


def _of_the_recipe(context: Context, spec: TrainingSpec) -> dict[str, Any]:
    """What `defaults=library` leaves out. Some releases lack some of them."""
    values = {
        "optim": "adamw_torch",
        "adam_beta1": spec.beta1,
        "adam_beta2": spec.beta2,
        "adam_epsilon": spec.eps,
        "weight_decay": spec.weight_decay,
        "seed": spec.seed % 2**32,
        "average_tokens_across_devices": True,
        "save_strategy": "no",
        "ddp_find_unused_parameters": recipe.has_unused(spec),
        "dataloader_pin_memory": context.placement.on_gpus,
    }
    if spec.trl:
        return values | {"gradient_checkpointing": False, "pad_to_multiple_of": None}
    return values | {"label_names": ["labels"], "remove_unused_columns": False}
