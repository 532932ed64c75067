"""Where DeepSpeed's interface differs from 0.14.4 on, and what it offers no public way to read."""

from __future__ import annotations

import argparse
import inspect
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ...protocol import model_loading
from ..errors import UnsupportedError


def default_clipping() -> float:
    """The limit on the gradient norm where a config names none."""
    from deepspeed.runtime.constants import GRADIENT_CLIPPING_DEFAULT

    return float(GRADIENT_CLIPPING_DEFAULT)


def scheduler(section: dict[str, Any], optimizer: Any) -> Any:
    """The learning-rate scheduler of a config's `scheduler` section, as the engine builds it."""
    from deepspeed.runtime import lr_schedules

    kind = getattr(lr_schedules, section["type"], None) or getattr(torch.optim.lr_scheduler, section["type"])
    return kind(optimizer, **section.get("params", {}))


def torch_optimizer(engine: Any) -> Any:
    """The optimizer that takes the step, inside DeepSpeed's wrappers."""
    optimizer = engine.optimizer
    while getattr(optimizer, "optimizer", None) is not None:
        optimizer = optimizer.optimizer
    return optimizer


def loss_scale(engine: Any) -> float:
    """The factor by which fp16 has multiplied the loss and the gradients, or 1."""
    return float(getattr(engine.optimizer, "loss_scale", None) or getattr(engine.optimizer, "cur_scale", 1.0))


def unsharded_masters(engine: Any) -> dict[Any, Any]:
    """By parameter, the fp32 copy that stage 0 keeps in half precision. The `safe_get` functions do not know it."""
    wrapper = engine.optimizer
    if not hasattr(wrapper, "fp32_groups"):
        return {}
    return _by_parameter(wrapper.fp16_groups, wrapper.fp32_groups)


def accumulated_gradients(engine: Any) -> dict[Any, Any]:
    """By parameter, the fp32 gradients that BF16_Optimizer reduces. Empty for any other optimizer.

    `safe_get_full_grad` gives this rank's last micro-batch in their place.
    """
    wrapper = engine.optimizer
    if not hasattr(wrapper, "fp32_groups_gradients"):
        return {}
    return _by_parameter(wrapper.bf16_groups, wrapper.fp32_groups_gradients)


def _by_parameter(half_groups: Any, fp32_groups: Any) -> dict[Any, Any]:
    groups = zip(half_groups, fp32_groups, strict=True)
    return {half: whole for halves, wholes in groups for half, whole in zip(halves, wholes, strict=True)}


def partitioned_moment(engine: Any, parameter: Any, key: str) -> Any | None:
    """At stages 1 and 2, one of Adam's moments, whole.

    `safe_get_full_optimizer_state` raises for every parameter group but the first.
    """
    if (whole := moment_fragment(engine, parameter, key)) is not None:
        torch.distributed.all_reduce(whole, group=fragment_group(parameter))
    return whole


def fragment_group(parameter: Any) -> Any | None:
    """At stages 1 and 2, the ranks whose fragments of its fp32 state add up to the whole."""
    return getattr(parameter, "_dp_group", None)


def master_fragment(parameter: Any) -> Any:
    """At stages 1 and 2, this rank's part of the master weights, in a tensor of zeros of the whole shape."""
    return _padded_with_zeros(parameter, lambda mapping: mapping.hp_fragment.detach())


def uses_bf16_optimizer(engine: Any) -> bool:
    """Whether the optimizer is BF16_Optimizer, which stage 1 takes to accumulate gradients in fp32."""
    return hasattr(engine.optimizer, "bf16_groups")


def master_partitions(engine: Any) -> list[Any]:
    """At stages 1 and 2, this rank's flat master weights for each parameter group."""
    if uses_bf16_optimizer(engine):
        return list(engine.optimizer.fp32_groups_flat_partition)
    return list(engine.optimizer.single_partition_of_fp32_groups)


def moment_fragment(engine: Any, parameter: Any, key: str) -> Any | None:
    """The same as `master_fragment` for one of Adam's moments. None if the optimizer has no such state."""
    partitions = master_partitions(engine)
    states = torch_optimizer(engine).state

    def fragment(mapping: Any) -> Any:
        address = mapping.hp_fragment_address
        return states[partitions[mapping.param_group_index]][key].narrow(0, address.start, address.numel)

    return _padded_with_zeros(parameter, fragment) if key in states.get(partitions[0], {}) else None


def _padded_with_zeros(parameter: Any, fragment: Callable[[Any], Any]) -> Any:
    whole = torch.zeros(parameter.numel(), dtype=torch.float32, device=parameter.device)
    if (mapping := parameter._hp_mapping) is not None:
        into = mapping.lp_fragment_address
        whole.narrow(0, into.start, into.numel).copy_(fragment(mapping))
    return whole.view_as(parameter)


def gradient_shard(parameter: Any) -> Any | None:
    """This rank's part of a gradient at stages 1 to 3, with the loss scale and without padding."""
    if hasattr(parameter, "ds_id"):
        from deepspeed.utils import safe_get_local_grad

        before = parameter.ds_tensor.ds_numel * torch.distributed.get_rank(parameter.ds_process_group)
        return safe_get_local_grad(parameter).flatten()[: max(0, parameter.ds_numel - before)]
    mapping = parameter._hp_mapping
    return None if mapping is None else mapping.get_lp_grad_fragment(parameter._index_in_param_group)


def gather_shards(parameter: Any, device: str) -> Any:
    """A ZeRO-3 parameter, whole. DeepSpeed's own gather partitions it anew, which could heal a stale shard."""
    shard = parameter.ds_tensor.detach().to(device)
    shards = shard.new_empty(torch.distributed.get_world_size(parameter.ds_process_group), shard.numel())
    torch.distributed.all_gather(list(shards), shard, group=parameter.ds_process_group)
    return shards.view(-1)[: parameter.ds_numel].view(parameter.ds_shape)


def scaled_for_backward(engine: Any, loss: Any) -> Any:
    """The loss with fp16's scale applied, for a script that calls `loss.backward()` itself."""
    if not engine.fp16_enabled():
        return loss
    if not hasattr(engine, "scale"):
        raise UnsupportedError("this DeepSpeed has no engine.scale, which loss.backward() needs in fp16")
    return engine.scale(loss)


def export_fp32(checkpoint: Path, into: Path) -> None:
    """Runs zero_to_fp32 into a new folder. Older versions write one file, and newer ones several."""
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as convert

    into.mkdir()
    one_file = "output_file" in inspect.signature(convert).parameters
    convert(str(checkpoint), str(into / "pytorch_model.bin" if one_file else into))


def make_universal(checkpoint: Path) -> None:
    """Converts the latest tag of a checkpoint, as `ds_to_universal.py` does from the command line."""
    from deepspeed.checkpoint import ds_to_universal

    tag = (checkpoint / "latest").read_text().strip()
    arguments = argparse.Namespace(
        input_folder=str(checkpoint / tag),
        output_folder=str(checkpoint / f"{tag}_universal"),
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    ds_to_universal.main(arguments)


def gather_experts_together(model: Any) -> None:
    """Does what DeepSpeed asks of a script whose model calls only the experts that have tokens.

    Under ZeRO-3 each call gathers weights, so ranks whose tokens chose different experts would wait for each other.
    """
    blocks = set()
    for module in model.modules():
        experts: Any = getattr(module, "experts", None)
        is_a_container = model_loading.HOLDS_EXPERTS.search(type(experts).__name__)
        if is_a_container and any("." in name for name, _ in experts.named_parameters()):
            blocks.add(type(module))
    if blocks:
        from deepspeed.utils import set_z3_leaf_modules

        set_z3_leaf_modules(model, list(blocks))


def knows_blocks_of_experts() -> bool:
    """Whether DeepSpeed does by default, for the models that it knows, what `gather_experts_together` does."""
    return find_spec("deepspeed.runtime.zero.leaf_module_config") is not None


def checkpoint_function(kind: str, ds_config: dict[str, Any] | None) -> Callable[..., Any]:
    """DeepSpeed's own activation checkpointing, for a value of `matrix.checkpointing`."""
    from deepspeed.runtime.activation_checkpointing import checkpointing

    section = (ds_config or {}).get("activation_checkpointing", {})
    checkpointing.configure(None, {"train_micro_batch_size_per_gpu": 1, "activation_checkpointing": section})
    function: Callable[..., Any] = (
        checkpointing.checkpoint if kind == "deepspeed" else checkpointing.non_reentrant_checkpoint
    )
    return function
