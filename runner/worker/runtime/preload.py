"""What a parent pays once, so that no forked rank pays it again."""

from __future__ import annotations

import contextlib
from importlib import import_module
from pathlib import Path

from ...protocol.messages import JobStep
from ..compat import patches

# Some versions lack some of these, and others import them on first use.
_LAZY = (
    "torch._inductor.compile_fx",
    "transformers.integrations.deepspeed",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.module_inject.auto_ep_layer",
)
_OWN = ("..tasks.training", "..scenarios.train", "..drivers.engine", "..drivers.reference")
_FOR_WEIGHTS = ("..inputs.weights", "transformers.modeling_utils")
_BY_NEED = {
    ("driver", "trainer"): "transformers.trainer",
    ("driver", "accelerate"): "accelerate",
    ("adapter", "lora"): "peft",
    ("parallel", "fsdp2"): "torch.distributed.fsdp",
    ("scenario", "resume"): "torch.distributed.checkpoint.state_dict",
}


def import_libraries(job_step: JobStep) -> None:
    import_module("torch")
    if any(task.kind == "weights" for task in job_step.tasks):
        _try_to_import(*_FOR_WEIGHTS)
    specs = [task.spec for task in job_step.tasks if task.kind == "training"]
    if not specs:
        return
    patches.apply(job_step.device)
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    needed = [module for (key, value), module in _BY_NEED.items() if any(spec[key] == value for spec in specs)]
    _try_to_import(*_LAZY, *_OWN, *needed)
    for weights in {spec["weights"] for spec in specs}:
        with contextlib.suppress(Exception):
            config = AutoConfig.from_pretrained(Path(weights))
            MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
            # transformers 5 compiles a thousand patterns here.
            import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping(config.model_type)


def _try_to_import(*names: str) -> None:
    """Whatever fails here fails again in the ranks that need it, where it is recorded."""
    for name in names:
        with contextlib.suppress(Exception):
            import_module(name, __package__)
