"""Axes that set one of a library's own options, such as `ds.zero_optimization.reduce_scatter`.

There is one for every key, so a point has only those that it sets. A value is a whole number, a word, or JSON text.
"""

from __future__ import annotations

import contextlib
import copy
import json
import re
from collections.abc import Mapping
from typing import Any

from runner.dsconfig import keys
from runner.errors import UsageError
from runner.formatting import slug

DEFAULT = "default"  # the value of an option that a cell does not set
LIBRARIES = ("ds", "trainer", "peft")  # DeepSpeed's config, TrainingArguments or TRL's config, and peft's config
_NAME = re.compile(rf"({'|'.join(LIBRARIES)})(\.\w+)+", re.ASCII)
_LEFT_OUT_OF_A_TAG = re.compile(r"^ds\.(zero_optimization\.)?|(?<=\.)params\.|(?<=er)\.type$")
_LONGEST_TAG = 90
_LONGEST_VALUE = 1000
_REACHES_OUTSIDE = re.compile(
    r"trainer\.(hub_|push_to_hub|report_to|trackio).*|ds\.(wandb|comet|tensorboard|csv_monitor|autotuning)(\..*)?"
    r"|.*(api_key|password|secret|\.token)"
)
# The keys that an axis or a setting decides, each with what to write in its place.
_DECIDED_BY = {
    r"ds.zero_optimization(.stage)?": "matrix.zero_stage",
    r"ds.zero_optimization.offload_(optimizer|param)(.device)?|ds.zero_optimization.cpu_offload\w*": "matrix.offload",
    r"ds.zero_optimization.zero_hpz_partition_size": "matrix.hpz",
    r"ds.zero_optimization.zero_quantized_(weights|gradients)": "matrix.quantize",
    r"ds.zero_optimization.overlap_comm": "matrix.overlap_comm",
    r"ds.(bf16|bfloat16|fp16)(.enabled)?|trainer.(bf16|fp16)": "matrix.precision",
    r"(ds|trainer).gradient_accumulation_steps": "matrix.grad_accum",
    r"ds.train_batch_size": "global_batch",
    r"ds.train_micro_batch_size_per_gpu|trainer.per_device_\w+": "micro_batch",
    r"ds.tensor_parallel.autotp_size|ds.expert_parallel.(enabled|autoep_size)|trainer.fsdp": "matrix.parallel",
    r"ds.checkpoint.load_universal": "matrix.resume_from",
    r"trainer.deepspeed": "ds_config",
    r"trainer.(max_steps|num_train_epochs|logging_steps|logging_strategy)": "steps",
    r"trainer.output_dir": "out",
}


def is_option(name: object) -> bool:
    """Whether an axis of this name sets a library's option."""
    return isinstance(name, str) and _NAME.fullmatch(name) is not None


def decided_by(name: str) -> str | None:
    """The axis or setting that decides this option, if one does."""
    return next((setting for pattern, setting in _DECIDED_BY.items() if re.fullmatch(pattern, name)), None)


def with_dotted_names(raw: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns `{ds: {bf16: {KEY: VALUE}}}`, as YAML may have it, into `{"ds.bf16.KEY": VALUE}`."""
    flat: dict[str, Any] = {}
    for key, value in raw.items():
        name = f"{prefix}{key}" if prefix else key
        if isinstance(value, Mapping) and value and (name in LIBRARIES or is_option(name)):
            flat |= with_dotted_names(value, f"{name}.")
        else:
            flat[name] = value
    return flat


def parse(name: str, raw: object, where: str) -> int | str:
    """The one way of writing this value. Raises UsageError for an option or a value that a cell cannot have."""
    if len(str(raw)) > _LONGEST_VALUE:
        raise UsageError(f"{where}.{name} is longer than the limit of {_LONGEST_VALUE:,} characters. Use ds_config=.")
    value = _decoded(raw.strip()) if isinstance(raw, str) else raw
    if isinstance(value, float) and value.is_integer():  # such as 5e8
        value = int(value)
    for key, part in with_dotted_names({name: value}).items():
        if problem := _why_refused(key, part):
            raise UsageError(f"{where}.{key} {problem}")
    if isinstance(value, int | str) and not isinstance(value, bool):
        return value
    return json.dumps(value, separators=(",", ":"), sort_keys=True)


def _why_refused(name: str, value: object) -> str | None:
    if setting := decided_by(name):
        return f"is decided by {setting}. Set that in its place."
    if _REACHES_OUTSIDE.fullmatch(name):
        return "would send a test run to your services, or store a secret in the report. Leave it out."
    if re.fullmatch(r"peft\.\w*dropout", name) and value not in (0, DEFAULT):
        return "would make two runs differ at random, so that they could not be compared. Leave it out."
    if not name.startswith("ds.") or value in (DEFAULT, None):
        return None
    if value == "auto":
        return 'cannot be "auto" here. Give the value itself, or use ds_config=.'
    kind = keys.get(keys.KNOWN, name.removeprefix("ds."))
    if kind is bool and not isinstance(value, bool):
        return f"is true or false, and not {value}."
    if kind in (int, float) and (isinstance(value, bool) or not isinstance(value, int | float)):
        return f"is a number, and not {value}."
    if isinstance(kind, dict) and not isinstance(value, dict):
        return f"is a section. Name one of its keys, as in {name}.KEY."
    return None


def _decoded(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(text.lower() if text.lower() in ("true", "false", "null") else text)
    return text


def of(point: Mapping[str, int | str], library: str) -> dict[str, Any]:
    """By dotted key, the values that a point gives to that library."""
    return {
        name.removeprefix(f"{library}."): _decoded(value) if isinstance(value, str) else value
        for name, value in point.items()
        if name.startswith(f"{library}.") and value != DEFAULT
    }


def applied_to(config: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the config with these values, by dotted key. Sections are made as they are needed."""
    changed = copy.deepcopy(dict(config))
    for name in ("optimizer", "scheduler"):  # another type takes other parameters
        if values.get(f"{name}.type", "") not in ("", keys.get(changed, f"{name}.type")):
            changed.pop(name, None)
    for dotted, value in sorted(values.items()):
        *sections, key = dotted.split(".")
        section = changed
        for name in sections:
            if not isinstance(section.get(name), dict):
                section[name] = {}
            section = section[name]
        section[key] = value
    return changed


def tag(point: Mapping[str, int | str]) -> str:
    """How the options of a point show in its cell's id. Empty if it has none."""
    tags = []
    for name, value in sorted(point.items(), key=lambda item: (not item[0].endswith(".type"), item[0])):
        if is_option(name) and value != DEFAULT:
            key = _LEFT_OUT_OF_A_TAG.sub("", name)
            tags.append(f"{key}_{slug(str(value).replace('.', 'p') if _is_a_fraction(value) else str(value))}")
    text = "-".join(tags)
    if len(text) <= _LONGEST_TAG:
        return text
    return f"{text[: _LONGEST_TAG - 7]}_{slug(text + '/')[-6:]}"


def _is_a_fraction(value: int | str) -> bool:
    return re.fullmatch(r"\d+\.\d+", str(value)) is not None
