"""The task behind every cell, reference and repeat."""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from ...protocol.messages import CONFIG_REFUSED
from ...protocol.task_specs import TrainingSpec
from .. import imports, old_settings
from ..compat import deepspeed_api, patches, refusals, support
from ..context import Context
from ..drivers import adapters, recipe
from ..errors import LibraryError, UnsupportedError, one_line
from ..inputs.rows import Rows
from ..loops.base import NotInThisReleaseError, WrongValueError
from ..models import remote_code
from ..reach import call_recorder
from ..recording.module_observer import LastStepTaken


def run(context: Context, fields: dict[str, Any]) -> None:
    """Runs the spec's scenario. Raises `UnsupportedError` if the stack says that it cannot."""
    spec = TrainingSpec(**fields)
    # This also fills fresh memory with NaN, so a read of it shows at once and not by luck. On a GPU, the strict mode
    # would replace the attention kernel that users train with.
    torch.use_deterministic_algorithms(not spec.is_undisturbed, warn_only=context.placement.on_gpus)
    if spec.defaults == "library" or spec.loop == "plugin_arguments":
        # DeepSpeed's default buckets would take gigabytes, and seconds to fill
        torch.utils.deterministic.fill_uninitialized_memory = False
    if not spec.timed_steps:
        patches.disable_flight_recorder()
        patches.use_one_gloo_thread()
    torch.manual_seed(spec.seed)
    if spec.unbuilt_op:
        raise UnsupportedError(spec.unbuilt_op)
    if spec.follows.get("default_clipping"):
        spec = replace(spec, max_grad_norm=deepspeed_api.default_clipping())
    remote_code.register(spec.weights)
    facts = recipe.facts(spec)
    support.require_the_model(facts, spec)
    support.require_of_the_device(spec, context.placement.on_gpus)
    rows = Rows(context, spec, recipe.media_dtype(spec))
    inputs = f"{facts['digest']}-{rows.digest}"
    context.recorder.write("facts", inputs=inputs, precision=spec.precision, tokens_per_step=rows.tokens_per_step)
    context.recorder.write("facts", lacks_sdpa=spec.attention == "sdpa" and not facts["has_sdpa"])
    under_deepspeed = spec.ds_config is not None or "deepspeed" in sys.modules
    made = patches.apply(context.device) if under_deepspeed else []
    if spec.precision == "fp16" and spec.ds_config and not context.placement.on_gpus:
        made += patches.allow_fp16_on_the_cpu()
    if not spec.timed_steps and not context.placement.on_gpus:
        made += patches.schedule_as_batch_work()
    if context.placement.on_gpus:
        torch.backends.cudnn.allow_tf32 = False
        made.append(patches.NO_TF32)
        if os.environ.get("USE_HUB_KERNELS") == "NO" and find_spec("kernels") and spec.driver != "reference":
            made.append(patches.NO_HUB_KERNELS)
    elif spec.parallel in ("fsdp", "fsdp2") and spec.driver != "engine":
        patches.allow_fsdp_on_the_cpu()
        made.append(patches.FSDP_ON_THE_CPU)
    if spec.loop == "offloaded_states" and spec.optimizer == "adamw":
        made.append(patches.TORCH_ADAM_OFFLOADED)
    context.recorder.write("facts", changes=[*made, patches.NO_RECORDER, patches.ONE_GLOO_THREAD])
    old_settings.give_to_deepspeed(spec.old_settings)
    old_settings.give_to_trainer(spec.old_settings)
    try:
        with call_recorder.recorded_to(context.recorder) if spec.records_reach else contextlib.nullcontext():
            import_module(f"..scenarios.{spec.scenario}", __package__).run(context, spec, rows)
    except LastStepTaken:
        return
    except NotInThisReleaseError as error:
        raise UnsupportedError(f"for loop={spec.loop}, {error}") from error
    except WrongValueError as error:
        raise LibraryError(str(error)) from error
    except Exception as error:
        if adapters.may_not_fit(spec) and refusals.peft_finds_no_layer(error):
            raise UnsupportedError(f"this adapter does not fit {facts['architecture']} ({one_line(error)})") from error
        if spec.ds_config and (refusals.is_config_rejection(error) or refusals.is_refusal_of_keys(error, spec.ds_keys)):
            cause = " ".join(str(error).split())[:300].rstrip(".")
            raise UnsupportedError(f"{CONFIG_REFUSED} this config ({type(error).__name__}: {cause})") from error
        raise
    if context.rank == 0 and context.phase == 1:
        context.recorder.write("facts", imported=imports.loaded())
