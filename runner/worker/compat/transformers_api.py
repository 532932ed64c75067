"""Where transformers' interface differs from 4.45 on."""

from __future__ import annotations

import inspect
from typing import Any

import transformers

from ...protocol import model_loading
from ..errors import UnsupportedError


def dtype_argument(dtype: Any) -> dict[str, Any]:
    """The argument of `from_pretrained` and `from_config` that sets the dtype."""
    return {model_loading.dtype_argument_name(transformers.__version__): dtype}


def class_names(auto_class: str, model_type: str) -> tuple[str, ...]:
    """The names of the classes that this `AutoModelFor...` class has for a type of model. It imports none of them."""
    if not hasattr(transformers, auto_class):
        return ()
    mapping = getattr(transformers, auto_class)._model_mapping
    registered = [model for config, model in mapping._extra_content.items() if config.model_type == model_type]
    names = registered[0].__name__ if registered else mapping._model_mapping.get(model_type, ())
    return (names,) if isinstance(names, str) else tuple(names)


def model_types() -> list[str]:
    """Those that this transformers has, or that a model's own code has added."""
    return list(transformers.CONFIG_MAPPING.keys())


def is_an_encoder(config: Any) -> bool:
    """Whether a model of this type attends both ways, unless its config says that it is a decoder."""
    if getattr(config, "is_encoder_decoder", False):
        return False
    return config.model_type == "bert-generation" or bool(class_names("AutoModelForMaskedLM", config.model_type))


def plain_experts(config: Any) -> dict[str, Any]:
    """The argument that runs a mixture's experts in a plain loop. Version 5's batched kernel has no fp64."""
    return {"experts_implementation": "eager"} if hasattr(config, "_experts_implementation") else {}


def tensor_parallel_arguments(ranks: int) -> dict[str, Any]:
    """The arguments of `from_pretrained` that split a model over that many ranks."""
    if not hasattr(transformers.PreTrainedModel, "supports_tp_plan"):
        raise UnsupportedError("this transformers has no tensor parallelism")
    config = getattr(getattr(transformers, "distributed", None), "DistributedConfig", None)
    if config is not None and "tp_size" in inspect.signature(config).parameters:
        return {"distributed_config": config(tp_size=ranks)}
    return {"tp_plan": "auto"}


def fsdp_arguments(version: int, on_gpus: bool) -> dict[str, Any]:
    """The arguments of `TrainingArguments` that shard each layer with that version of FSDP."""
    from transformers import training_args

    if version == 2 and "fsdp_version" not in inspect.getsource(training_args):
        raise UnsupportedError("this transformers' TrainingArguments cannot ask for FSDP2")
    settings = {"version": version, "fsdp_version": version}
    if version == 1 and not on_gpus:
        settings["sync_module_states"] = False  # which needs a GPU
    return {"fsdp": "full_shard auto_wrap", "fsdp_config": settings}
