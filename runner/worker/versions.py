"""Every difference between versions of the libraries under test, and every change that we make to them."""

from __future__ import annotations

import contextlib
import sys
from importlib import import_module
from typing import Any

import torch
import transformers

from .protocol import Training, Turn
from .refusals import UnsupportedError

# Imported on first use by some versions, which would cost each forked rank the time again.
_LAZY_MODULES = (
    "torch._inductor.compile_fx",
    "transformers.integrations.deepspeed",
    "transformers.models.llama.modeling_llama",
    "deepspeed.runtime.zero.muon.muon_optimizer",
)


def warm_up(turn: Turn) -> None:
    adapt(turn.device)
    for name in _LAZY_MODULES:
        with contextlib.suppress(ImportError):
            import_module(name)
    with contextlib.suppress(ImportError, AttributeError):  # transformers 5 compiles a thousand patterns here
        import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")


def adapt(device: str) -> list[str]:
    """Imports DeepSpeed, and returns a sentence for each change made to its behaviour."""
    import_module("deepspeed")
    transformers.utils.logging.disable_progress_bar()
    backend = sys.modules.get("deepspeed.comm.torch")
    if device != "cpu" or not hasattr(backend, "build_shm_op"):
        return []
    backend.build_shm_op = lambda: None  # type: ignore[union-attr]
    return ["DeepSpeed's shared-memory all-reduce op is not built, so gloo carries every collective."]


def dtype_argument(dtype: Any) -> dict[str, Any]:
    """transformers 4.56 renamed the argument of `from_pretrained` and `from_config`."""
    release = tuple(int(part) for part in transformers.__version__.split(".")[:2])
    return {"dtype" if release >= (4, 56) else "torch_dtype": dtype}


def require_deepspeed_support(spec: Training) -> None:
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    accelerator = get_accelerator()
    supported = {"fp16": accelerator.is_fp16_supported, "bf16": accelerator.is_bf16_supported}.get(spec.precision)
    if supported and not supported():
        raise UnsupportedError(f"DeepSpeed does not support {spec.precision} on this {accelerator.device_name()}")

    zero = (spec.ds_config or {}).get("zero_optimization", {})
    fields = getattr(DeepSpeedZeroConfig, "model_fields", None) or DeepSpeedZeroConfig.__fields__  # pydantic 2, 1
    known = {*fields, *(field.alias for field in fields.values())}
    if unknown := sorted(set(zero) - known):
        raise UnsupportedError(f"this DeepSpeed has no zero_optimization.{unknown[0]}")
    if zero.get("zero_quantized_weights") or zero.get("zero_quantized_gradients"):
        builder = accelerator.get_op_builder("QuantizerBuilder")
        if builder is None or builder.__name__ == "NotImplementedBuilder":
            raise UnsupportedError(f"DeepSpeed has no quantizer op for this {accelerator.device_name()}")


def torch_optimizer(engine: Any) -> Any:
    """The optimizer that takes the step, inside DeepSpeed's wrappers."""
    optimizer = engine.optimizer
    while getattr(optimizer, "optimizer", None) is not None:
        optimizer = optimizer.optimizer
    return optimizer


def loss_scale(engine: Any) -> float:
    return float(getattr(engine.optimizer, "loss_scale", None) or getattr(engine.optimizer, "cur_scale", 1.0))


def unsharded_masters(engine: Any) -> dict[Any, Any]:
    """Stage 0 in half precision keeps an fp32 copy of each parameter that the `safe_get` functions do not know."""
    wrapper = engine.optimizer
    if not hasattr(wrapper, "fp32_groups"):
        return {}
    groups = zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True)
    return {half: master for halves, masters in groups for half, master in zip(halves, masters, strict=True)}


def partitioned_moment(engine: Any, parameter: Any, key: str) -> Any | None:
    """At stages 1 and 2, whole. `safe_get_full_optimizer_state` raises for every parameter group but the first."""
    partitions, states = engine.optimizer.single_partition_of_fp32_groups, torch_optimizer(engine).state
    if key not in states.get(partitions[0], {}):
        return None
    whole = torch.zeros(parameter.numel(), device=parameter.device)
    if (mapping := parameter._hp_mapping) is not None:
        into, out_of = mapping.lp_fragment_address, mapping.hp_fragment_address
        part = states[partitions[mapping.param_group_index]][key].narrow(0, out_of.start, out_of.numel)
        whole.narrow(0, into.start, into.numel).copy_(part)
    torch.distributed.all_reduce(whole, group=parameter._dp_group)
    return whole.view_as(parameter)


def gather_shards(parameter: Any, device: str) -> Any:
    """A ZeRO-3 parameter, whole. DeepSpeed's own gather partitions it anew, which could heal a stale shard."""
    shard = parameter.ds_tensor.detach().to(device)
    shards = [torch.empty_like(shard) for _ in range(torch.distributed.get_world_size(parameter.ds_process_group))]
    torch.distributed.all_gather(shards, shard, group=parameter.ds_process_group)
    return torch.cat(shards)[: parameter.ds_numel].view(parameter.ds_shape)
