"""Asks the stack whether it can do what a cell needs. It never goes by version numbers."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import transformers

from ...protocol.loops import LOOPS
from ...protocol.messages import HAS_NO_KEY
from ...protocol.task_specs import TrainingSpec
from .. import objectives
from ..errors import UnsupportedError
from ..inputs.trl_rows import IMAGE
from . import config_schema

_PLAIN_DECODERS = ("llama", "mistral", "qwen2", "qwen3")


def require(module: str, attribute: str, purpose: str) -> Any:
    """Imports an attribute of a module. Raises `UnsupportedError`, naming the purpose, if the stack lacks it."""
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError, RuntimeError) as error:  # transformers' lazy imports raise the last
        cause = " ".join(str(error).split())[:200]
        raise UnsupportedError(f"{purpose} needs {module}.{attribute} ({cause})") from error


def require_the_model(facts: dict[str, Any], spec: TrainingSpec) -> None:
    """Raises `UnsupportedError` if transformers lacks the model with these facts, or that cannot do what is asked."""
    objective = objectives.of(spec.weights)
    if objective.auto_class(facts["model_type"]) is None:
        raise UnsupportedError(f"this transformers has no {facts['task']} class for the type {facts['model_type']}")
    if spec.parallel in ("tp", "autotp") and not (facts["shape"] and facts["task"] == "causal_lm"):
        raise UnsupportedError(
            f"parallel={spec.parallel} is run only on a dense decoder, unlike {facts['architecture']}"
        )
    needs_a_plain_decoder = LOOPS[spec.loop].needs_a_plain_decoder or spec.parallel in ("pipeline", "ulysses")
    if needs_a_plain_decoder and not (facts["model_type"] in _PLAIN_DECODERS and facts["task"] == "causal_lm"):
        setting = f"parallel={spec.parallel}" if spec.loop == "plain" else f"loop={spec.loop}"
        raise UnsupportedError(f"a cell with {setting} needs a decoder like Llama, unlike {facts['architecture']}")
    if spec.trl and not objective.generates:
        _require_images_in_trl(facts, spec)
    if spec.scenario == "generate" and not objective.generates:
        raise UnsupportedError(f"scenario=generate continues a prompt of text, which {facts['architecture']} does not")


def _require_images_in_trl(facts: dict[str, Any], spec: TrainingSpec) -> None:
    row_format = objectives.of(spec.weights).row_format
    if list(row_format.media) != [IMAGE] or row_format.has_decoder or not row_format.placeholders:
        raise UnsupportedError(
            f"TRL's {spec.trl.upper()} trainer is run on causal language models, and on those whose one other input "
            f"is {IMAGE}. {facts['architecture']} is neither"
        )
    if spec.loop not in ("plain", "chat_dataset"):
        raise UnsupportedError(f"a cell with loop={spec.loop} has no images, which {facts['architecture']} needs")
    collator = {"sft": "DataCollatorForVisionLanguageModeling", "dpo": "DataCollatorForVisionPreference"}[spec.trl]
    require(f"trl.trainer.{spec.trl}_trainer", collator, "training on images")


def require_of_the_device(spec: TrainingSpec, on_gpus: bool) -> None:
    """Raises `UnsupportedError` for what only a GPU can do."""
    saves_whole_weights = spec.scenario == "export" or (spec.scenario == "resume" and spec.driver != "engine")
    if (spec.ds_config or {}).get("compile", {}).get("deepcompile") and not on_gpus:
        raise UnsupportedError("DeepCompile needs a GPU")
    # On the CPU, Reflow crashes, and ZenFlow's loss is NaN after its first update. Why that is NaN is not known.
    for section in ("zenflow", "reflow"):
        if (spec.ds_config or {}).get("zero_optimization", {}).get(section) is not None and not on_gpus:
            raise UnsupportedError(f"a config with zero_optimization.{section} is run only on GPUs")
    if spec.parallel == "fsdp" and saves_whole_weights and not on_gpus:
        raise UnsupportedError("on the CPU, FSDP's first version frees the whole weights that it is about to save")


def require_of_transformers(spec: TrainingSpec, packed: bool) -> None:
    """Raises `UnsupportedError` if transformers cannot run the cell's attention here."""
    if spec.attention == "flash" and not transformers.utils.is_flash_attn_2_available():
        raise UnsupportedError("flash attention needs a GPU and the flash-attn package")
    if packed and spec.attention != "flash":
        require("transformers.masking_utils", "find_packed_sequence_indices", "keeping packed documents apart")


def require_of_deepspeed(spec: TrainingSpec) -> None:
    """Raises `UnsupportedError` if DeepSpeed lacks the cell's precision here, or one of its ZeRO settings."""
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    accelerator = get_accelerator()
    supported = {"fp16": accelerator.is_fp16_supported, "bf16": accelerator.is_bf16_supported}.get(spec.precision)
    if supported and not supported():
        raise UnsupportedError(f"DeepSpeed does not support {spec.precision} on this {accelerator.device_name()}")
    if spec.parallel == "autoep":
        require("deepspeed.module_inject.auto_ep_layer", "AutoEPMoELayer", "AutoEP")
    if str((spec.ds_config or {}).get("optimizer", {}).get("type")).lower() in ("muadam", "muadamw", "musgd"):
        require("mup", "MuAdam", "this optimizer")
    if spec.ds_keys:
        schema = config_schema.read()
        if lacking := [key for key in spec.ds_keys if config_schema.lacks(schema, key)]:
            raise UnsupportedError(f"this DeepSpeed {HAS_NO_KEY} {lacking[0]}")
    fields = getattr(DeepSpeedZeroConfig, "model_fields", None) or DeepSpeedZeroConfig.__fields__  # pydantic 2, 1
    known = {*fields, *(field.alias for field in fields.values())}
    if unknown := sorted(set((spec.ds_config or {}).get("zero_optimization", {})) - known):
        raise UnsupportedError(f"this DeepSpeed has no zero_optimization.{unknown[0]}")


def op_builder(name: str) -> Any:
    """DeepSpeed's builder of that name. Raises `UnsupportedError` if the op cannot be built here."""
    from deepspeed.accelerator import get_accelerator

    accelerator = get_accelerator()
    builder = accelerator.get_op_builder(name)
    if builder is None or builder.__name__ == "NotImplementedBuilder":
        raise UnsupportedError(f"DeepSpeed has no {name} for this {accelerator.device_name()}")
    if not builder().is_compatible():
        raise UnsupportedError(f"DeepSpeed finds that its {name} cannot be built here; `ds_report` says why")
    return builder()
