"""Makes a cell for each key of DeepSpeed's config, from the schema alone, so that a new key needs no change here."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from runner.config.settings import Settings
from runner.dsconfig.keys import sections_of
from runner.dsconfig.schema import ConfigKey, ConfigSchema
from runner.plan import options

_Entry = dict[str, Any]  # of a sweep's `optional`

_SIZES = [1_000, 1_000_000]  # in elements: below the size of each matrix of a tiny model, and above that of them all
_IS_A_SIZE = re.compile(r"(bucket_size|group_size|_threshold|live_parameters|reuse_distance)$")
_IS_A_DTYPE = re.compile(r"(dtype|data_type)$")
# A section with one of these writes to a service or a folder of the user's.
_OF_A_MONITOR = ("project", "api_key", "output_path", "url", "uri", "host")
# These are for inference, or tune a launcher or a disk. The last two keys only let an optimizer be used.
_NOT_TRAINING = re.compile(
    r"autotuning|aio|hybrid_engine|weight_quantization|nebula|datastates|elasticity|zero_(allow|force)"
)
_LR = 1e-3
_DEEPSPEEDS_ADAM: _Entry = {"ds.optimizer.type": "AdamW", "ds.optimizer.params.lr": _LR}
# What a cell needs for a key to have an effect. Every pattern that is found in the key's name applies.
_NEEDED: dict[str, _Entry] = {
    r"^zero_optimization\.": {"zero_stage": [1, 2, 3]},
    r"stage3_|\.offload_param\.|sub_group|super_offload|quantized|reflow|leaf_module": {"zero_stage": 3},
    r"offload_optimizer|zenflow|reflow": {"offload": "optimizer"},
    r"\.offload_param\.": {"offload": "param"},
    r"^bf16\.|reflow": {"precision": "bf16"},
    r"^fp16\.": {"precision": "fp16"},
    r"^activation_checkpointing\.": {"checkpointing": "deepspeed", "zero_stage": 2},
    r"^tensor_parallel\.": {"parallel": "autotp", "zero_stage": 1},
    r"^expert_parallel\.|expert_parallelism": {"parallel": "autoep", "model": "tiny-moe", "zero_stage": 1},
    r"^pipeline\.": {"parallel": "pipeline", "zero_stage": 1},
    r"^seq_parallel": {"parallel": "ulysses", "zero_stage": 3},
    r"^compile\.": {"loop": "compiled", "zero_stage": 1},
    r"^checkpoint\.|_checkpoint$|load_from": {"scenario": "resume"},
    r"model_save": {"scenario": "export"},
    r"zenflow|reflow|master_weights": _DEEPSPEEDS_ADAM | {"offload": "optimizer"},
    r"zenflow": {"zero_stage": 2, "overlap_comm": True},
    r"bf16_optimizer_states": {"ds.bf16.bf16_master_weights_and_grads": True},
    r"master_weights|optimizer_states": {"zero_stage": [2, 3]},
    r"compute_grad_norm": {"ds.gradient_clipping": 0},
    r"^prescale": {"ds.zero_optimization.reduce_scatter": False},
    r"contiguous_memory": {
        "ds.activation_checkpointing.partition_activations": True,
        "ds.activation_checkpointing.number_checkpoints": 2,
    },
    r"^dataloader": {"loop": "deepspeed_loader", "zero_stage": 1},
}
_SWITCHES = {"compile": "compile.deepcompile"}  # any other section's is `enabled`
_ANY_KEY: _Entry = {"zero_stage": [0, 2, 3], "grad_accum": 2}
# By the end of its name, a value for a scheduler's parameter with which its whole shape shows within a few steps.
_SCHEDULE_VALUES: dict[str, Any] = {
    "total_num_steps": 6,
    "num_steps": 3,
    "step_size": 3,
    "max_lr": 2 * _LR,
    "min_lr": _LR / 4,
}
_FURTHER_SCHEDULE_VALUES: dict[str, Any] = {"stair_count": 2, "_rate": 0.5, "_ratio": 0.25, "warmup_type": "linear"}


def added_to(settings: Settings, schemas: Sequence[ConfigSchema] | None) -> Settings:
    """The settings with an optional entry for each key. `schemas` are the baseline's, and then each candidate's."""
    if schemas is None:  # `cells=` may name any of them
        return settings.model_copy(update={"optional": settings.optional | {"schema": [_ANY_KEY]}, "cells": []})
    entries = [entry for schema in schemas[1:] or schemas for entry in entries_for(schema)]
    return settings.model_copy(update={"optional": settings.optional | {"schema": entries}})


def entries_for(schema: ConfigSchema) -> Iterator[_Entry]:
    """Each changes one key, or names one optimizer or scheduler."""
    for name, key in schema.keys.items():
        if _is_tried(name, key, schema) and (values := _other_values(name, key)):
            yield _needed_by(name, schema) | {f"ds.{name}": values}
    for optimizer in schema.optimizers:
        yield {
            "zero_stage": [0, 2, 3],
            "ds.optimizer.type": optimizer,
            "ds.optimizer.params.lr": _LR,
            "ds.zero_allow_untested_optimizer": True,
        }
    for scheduler, parameters in schema.schedulers.items():
        yield from _scheduler_entries(scheduler, parameters)


def _is_tried(name: str, key: ConfigKey, schema: ConfigSchema) -> bool:
    section = name.partition(".")[0]
    is_a_monitor = any(f"{section}.{sibling}" in schema.keys for sibling in _OF_A_MONITOR)
    return not (key.deprecated or is_a_monitor or _NOT_TRAINING.match(name) or options.decided_by(f"ds.{name}"))


def _other_values(name: str, key: ConfigKey) -> list[Any]:
    if isinstance(key.default, bool):
        return [not key.default]
    if key.choices:
        return [choice for choice in key.choices if choice != key.default]
    if _IS_A_DTYPE.search(name):
        return [dtype for dtype in ("fp32", "bf16") if dtype != key.default]
    return _SIZES if _IS_A_SIZE.search(name) else []


def _needed_by(name: str, schema: ConfigSchema) -> _Entry:
    entry = dict(_ANY_KEY)
    for pattern, needed in _NEEDED.items():
        if re.search(pattern, name):
            entry |= needed
    if _IS_A_DTYPE.search(name):
        entry["precision"] = "bf16"  # over which a wider dtype is meant to change nothing
    for switch in _switches_of(name, schema):
        entry[f"ds.{switch}"] = True
        if entry["zero_stage"] == _ANY_KEY["zero_stage"]:  # the switch itself is tried at each
            entry["zero_stage"] = 2
    if name.startswith("torch_autocast."):  # which is over weights in fp32
        entry["precision"] = "fp32"
    return entry


def _switches_of(name: str, schema: ConfigSchema) -> list[str]:
    """The flags that turn on the sections in which a key stands, where those are off by default."""
    flags = [_SWITCHES.get(section, f"{section}.enabled") for section in sections_of(name)]
    off = [flag for flag in flags if flag in schema.keys and not schema.keys[flag].default]
    return [flag for flag in off if flag != name and not options.decided_by(f"ds.{flag}")]


def _scheduler_entries(scheduler: str, parameters: dict[str, Any]) -> Iterator[_Entry]:
    """One with what a short run needs, and one with every other parameter changed too."""
    needed = _values_by_ending(parameters, _SCHEDULE_VALUES)
    flipped = {name: not default for name, default in parameters.items() if isinstance(default, bool)}
    for values in (needed, needed | _values_by_ending(parameters, _FURTHER_SCHEDULE_VALUES) | flipped):
        yield {"zero_stage": 1, "ds.scheduler.type": scheduler, "ds.scheduler.params": values}


def _values_by_ending(parameters: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    chosen = {}
    for name in parameters:
        if ending := next((ending for ending in values if name.endswith(ending)), None):
            chosen[name] = values[ending]
    return chosen
