"""Imports in the parent process what its tasks will need, so that no forked rank pays for it again."""

from __future__ import annotations

import contextlib
from importlib import import_module
from pathlib import Path
from typing import Any

from ...protocol.input_facts import read_facts
from ...protocol.messages import JobStep
from .. import objectives
from ..compat import patches

# The libraries import these on first use. Some versions lack some of them.
_IMPORTED_LATE = (
    "torch._inductor.compile_fx",
    "transformers.integrations.deepspeed",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.module_inject.auto_ep_layer",
)
_IMPORTED_BY_MODELS = (
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",  # for all that it shares with the others
    "torch._dynamo",  # by the first optimizer
)
# By a field of the spec and its value, a module that only such tasks need.
_NEEDED_FOR = {
    ("driver", "trainer"): "transformers.trainer",
    ("driver", "accelerate"): "accelerate",
    ("driver", "sft"): "trl.trainer.sft_trainer",
    ("driver", "dpo"): "trl.trainer.dpo_trainer",
    ("parallel", "fsdp"): "torch.distributed.fsdp",
    ("parallel", "fsdp2"): "torch.distributed.fsdp",
    ("scenario", "resume"): "torch.distributed.checkpoint.state_dict",
}


def import_libraries(job_step: JobStep) -> None:
    """Raises if torch, DeepSpeed or transformers cannot be imported.

    Any other failure is passed over. It happens again in the ranks that need the module, where it is recorded.
    """
    import_module("torch")
    if any(task.kind == "weights" for task in job_step.tasks):
        with contextlib.suppress(Exception):
            from ..tasks import weights  # noqa: F401
        _try_to_import(*_IMPORTED_BY_MODELS)
        with contextlib.suppress(Exception):
            _compile_renaming_patterns()
    specs = [task.spec for task in job_step.tasks if task.kind == "training"]
    if specs:
        _import_for_training(specs, job_step.device)


def _import_for_training(specs: list[dict[str, Any]], device: str) -> None:
    patches.apply(device)
    _try_to_import(*_IMPORTED_LATE)
    with contextlib.suppress(Exception):  # as statements, so that mypy finds a module that has been renamed
        from ..drivers import engine, reference  # noqa: F401
        from ..scenarios import train  # noqa: F401
        from ..tasks import training  # noqa: F401
    for (field, value), module in _NEEDED_FOR.items():
        if any(spec[field] == value for spec in specs):
            _try_to_import(module)
    if any(spec["adapter"] != "none" for spec in specs):
        _try_to_import("peft")
    for weights in {spec["weights"] for spec in specs}:
        with contextlib.suppress(Exception):
            _import_model_code(weights)


def _import_model_code(weights: str) -> None:
    """Not a model's own code, which could replace a class that another task's model uses."""
    facts = read_facts(Path(weights))
    objectives.of(weights)
    if not facts["auto_map"]:
        getattr(import_module("transformers"), facts["architecture"])
    _compile_renaming_patterns()


def _compile_renaming_patterns() -> None:
    """transformers 5 compiles a thousand of them when it first loads or saves a model of any type."""
    import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")


def _try_to_import(*names: str) -> None:
    for name in names:
        with contextlib.suppress(Exception):
            import_module(name)
