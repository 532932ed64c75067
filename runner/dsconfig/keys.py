"""The keys that DeepSpeed has had since 0.14, and what each holds. A section marked OPEN is not looked into."""

from __future__ import annotations

from typing import Any

OPEN: dict[str, Any] = {}


def _of_type(kind: object, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


_OFFLOAD = _of_type(str, "device nvme_path") | {"buffer_count": int, "pin_memory": bool}
# Each is also known with stage3_ before it.
STAGE_3_KEYS = _of_type(
    int,
    "prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters "
    "max_reuse_distance module_granularity_threshold",
) | _of_type(bool, "gather_16bit_weights_on_model_save use_all_reduce_for_fetch_params allgather_sequential")
_ZERO = {
    **STAGE_3_KEYS,
    **{f"stage3_{name}": kind for name, kind in STAGE_3_KEYS.items()},
    **_of_type(
        int, "stage reduce_bucket_size allgather_bucket_size sub_group_size zero_hpz_partition_size mics_shard_size"
    ),
    **_of_type(
        bool,
        "contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce allgather_partitions overlap_comm "
        "compute_grad_norm retain_gpu_grad_partition_until_step load_from_fp32_weights elastic_checkpoint "
        "cpu_offload cpu_offload_param cpu_offload_params cpu_offload_use_pin_memory ignore_unused_parameters "
        "stage3_gather_fp16_weights_on_model_save legacy_stage1 round_robin_gradients zero_quantized_weights "
        "zero_quantized_nontrainable_weights zero_quantized_gradients mics_hierarchical_params_gather "
        "memory_efficient_linear pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings "
        "enable_sanity_checks save_muon_momentum_buffer_in_memory",
    ),
    **_of_type(object, "zenflow reflow leaf_module zeropp_loco_param parameter_alignment"),
    "offload_param": _OFFLOAD | _of_type(int, "buffer_size max_in_cpu"),
    "offload_optimizer": _OFFLOAD
    | _of_type(bool, "pipeline_read pipeline_write fast_init super_offload")
    | _of_type(float, "ratio cpuadam_cores_perc"),
}
KNOWN: dict[str, Any] = {
    **_of_type(int, "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps"),
    **_of_type(float, "gradient_clipping gradient_predivide_factor"),
    **_of_type(
        bool,
        "prescale_gradients wall_clock_breakdown memory_breakdown dump_state disable_allgather sparse_gradients "
        "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer dataloader_drop_last disable_python_gc "
        "managed_gradient_accumulation use_data_before_expert_parallelism graph_harvesting",
    ),
    **_of_type(str, "communication_data_type seq_parallel_communication_data_type gradient_allreduce_op"),
    **_of_type(object, "steps_per_print log_level vocabulary_size sequence_parallel_size"),
    **_of_type(
        OPEN,
        "activation_checkpointing aio amp autotuning checkpoint comet comms_logger compile compression_training "
        "csv_monitor curriculum_learning data_efficiency data_types datastates eigenvalue elasticity expert_parallel "
        "flops_profiler hybrid_engine nebula pipeline progressive_layer_drop quantize_training sparse_attention "
        "tensor_parallel tensorboard timers torch_autocast wandb weight_quantization",
    ),
    "zero_optimization": _ZERO,
    "optimizer": {"type": str, "params": OPEN, "legacy_fusion": bool},
    "scheduler": {"type": str, "params": OPEN},
    "bf16": _of_type(
        bool, "enabled immediate_grad_update check_grad_overflow bf16_master_weights_and_grads bf16_optimizer_states"
    ),
    "fp16": _of_type(bool, "enabled auto_cast consecutive_hysteresis fp16_master_weights_and_grads")
    | _of_type(int, "initial_scale_power loss_scale_window hysteresis")
    | _of_type(float, "loss_scale min_loss_scale"),
}
# The sections in which DeepSpeed rejects an unknown key. Elsewhere it ignores one.
STRICT = ("zero_optimization", "bf16", "fp16")
# Each asks for master weights or optimizer state in half precision.
HALF_PRECISION_STATE = (
    "fp16.fp16_master_weights_and_grads",
    "bf16.bf16_master_weights_and_grads",
    "bf16.bf16_optimizer_states",
)


def sections_of(dotted: str) -> list[str]:
    """The sections in which a key stands: `a` and `a.b` for `a.b.c`."""
    return [dotted[:end] for end, letter in enumerate(dotted) if letter == "."]


def get(config: Any, dotted: str, default: Any = None) -> Any:
    """Look up a dotted key such as "bf16.enabled", or return `default` if it is absent."""
    for key in dotted.split("."):
        if not isinstance(config, dict) or key not in config:
            return default
        config = config[key]
    return config


def get_explicit(config: Any, dotted: str, default: Any = None) -> Any:
    """Look up a dotted key like `get`, but also return `default` if its value is null or "auto"."""
    value = get(config, dotted)
    return default if value in (None, "auto") else value
