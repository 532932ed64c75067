# The one sweep to run before an upgrade. It needs no compiler. docs/sweeps.md says what it covers.
steps: 6
timing:
  spot_checks:  # the plainest cell that meets each is timed
    - {zero_stage: 2, scenario: train, parallel: zero, driver: [engine, trainer]}
    - {zero_stage: 3, scenario: train, parallel: zero, driver: trainer}
    - {zero_stage: 3, scenario: train, parallel: zero, model: tiny-deep}
matrix:
  model: [tiny-llama, tiny-tied, tiny-moe, tiny-odd]
  zero_stage: [0, 1, 2, 3]
  offload: [none, optimizer, param, all]
  hpz: [1, 2]
  nodes: [1, 2]
  precision: [fp32, bf16]
  grad_accum: [1, 4]
  driver: [engine, engine_autograd, engine_manual, trainer, accelerate]
  scenario: [train, eval_first, resume, export, generate, init, two_models]
  resume_from: [step, epoch, universal]
  parallel: [zero, ddp, fsdp2]
  adapter: [none, lora]
  attention: [sdpa, eager]
  optimizer: [adamw, sgd]
  checkpointing: [none, non_reentrant, reentrant]
  clipping: [active, inactive]
  rows: [even, padded, packed]
on_gpus:
  precision: [fp16]
  overlap_comm: [true, false]
include:  # models unlike those above
  - {model: "tiny:t5", zero_stage: 3, rows: padded}
  - {model: "tiny:bert", zero_stage: 3, offload: optimizer, driver: accelerate}
  - {model: "tiny:llava", zero_stage: 3, precision: bf16, grad_accum: 4}
  - {model: "tiny:whisper", zero_stage: 2, grad_accum: 4}
  - {model: "tiny:mamba", zero_stage: 3, checkpointing: non_reentrant}
exclude:
  - {overlap_comm: false, zero_stage: "<3"}  # which is the default there
cover:
  triples:
    - {axes: [zero_stage, offload, grad_accum, precision, driver], where: {scenario: train}}
    - {axes: [zero_stage, precision, scenario]}
  # Such a cell could hide a fault in its other axes. So it counts only for combinations that cannot be had without it.
  apart:
    - {precision: "!=fp32"}  # its rounding is a thousand times as large
    - {adapter: "!=none"}  # the model's own weights get no gradient
    - {optimizer: sgd}  # it has none of Adam's state
    - {resume_from: epoch}  # no reference sees its batches
    - {scenario: init}
    - {parallel: "!=zero"}
    - {attention: flash}
    - {quantize: "!=none"}
    # These stop early, or are skipped, on many releases.
    - {driver: engine_autograd}
    - {driver: trainer, scenario: eval_first}
    - {scenario: two_models, hpz: ">1"}
# Each item is a small matrix of its own. A stack that lacks what one needs skips it.
optional:
  models:
    - {model: tiny-deep, zero_stage: 3}
    - {model: tiny-moe, zero_stage: 3, router_loss: true}
    - {model: tiny-moe, zero_stage: 0, router_loss: true, driver: engine_manual, grad_accum: 4}
    - {model: tiny-moe, zero_stage: 2, router_loss: true, driver: engine_autograd}
    - {model: tiny-moe, zero_stage: 2, router_loss: true, driver: trainer, grad_accum: 4}
    - {model: tiny-moe, zero_stage: 1, router_loss: true, driver: accelerate, grad_accum: 4}
  tensor_parallel:
    - {parallel: tp, scenario: generate}
    - {parallel: tp, scenario: resume, precision: bf16, grad_accum: 4}
    - {parallel: autotp, zero_stage: 0, scenario: generate}
    - {parallel: autotp, zero_stage: 2, scenario: resume, grad_accum: 4}
  loops:
    - {loop: [module_forward, two_backwards, edited_state, frozen_layers], zero_stage: [2, 3], grad_accum: 2}
    - {loop: [no_grad_forward, outside_weight, offloaded_states, gathered_weights, late_module, generation], zero_stage: 3}
    - {loop: [extra_parameters, added_tokens, tiled_linear], zero_stage: 3, scenario: resume}
    - {loop: [rebuilt_engine, reloaded_weights, coalesced, tiled_mlp, larger_micro_batches], grad_accum: 2}
    - {loop: [two_forwards, output_backward, no_sync, deepspeed_loader, uneven_epochs], zero_stage: 1, grad_accum: 2}
    - {loop: [offloaded_states, extra_parameters, engine_reports, tiled_loss, own_rate], zero_stage: 2}
    - {loop: short_lived_engines, zero_stage: 2, precision: bf16}
    - {loop: two_backwards, zero_stage: 2, offload: optimizer}
    - {loop: compiled, zero_stage: 1}
    - {loop: [own_sampler, uneven_epochs], driver: [trainer, accelerate], zero_stage: 2, grad_accum: 2}
    - {loop: [own_loss, iterable_dataset], driver: trainer, zero_stage: 1, grad_accum: 2, rows: padded}
    - {loop: [own_sampler, iterable_dataset, split_batches], driver: accelerate, parallel: ddp, scenario: resume}
    - {loop: own_metrics, driver: trainer, rows: padded}
    - {loop: plugin_arguments, driver: accelerate, grad_accum: 2, scenario: export}
  defaults:
    - {defaults: library, driver: [engine, trainer], zero_stage: [2, 3], grad_accum: 2}
    - {defaults: library, driver: accelerate, parallel: [zero, ddp], grad_accum: 2}
    - {defaults: library, driver: [engine, sft], precision: bf16, adapter: lora}
  keys:
    - zero_stage: [2, 3]
      precision: bf16
      ds: {communication_data_type: fp32, zero_optimization: {reduce_bucket_size: 5000}}
    - zero_stage: [1, 2]
      grad_accum: 2
      ds: {zero_optimization: {contiguous_gradients: false, reduce_scatter: false}, wall_clock_breakdown: true}
    - zero_stage: 2
      scenario: resume
      ds: {zero_optimization: {round_robin_gradients: true, use_multi_rank_bucket_allreduce: false}}
    - scenario: resume
      model: tiny-odd
      ds.zero_optimization: {sub_group_size: 1000, stage3_use_all_reduce_for_fetch_params: true}
    - ds.zero_optimization: {stage3_param_persistence_threshold: 1000, stage3_max_reuse_distance: 0, reduce_scatter: false}
      grad_accum: 2
    - {zero_stage: 1, precision: bf16, grad_accum: 2, scenario: resume, ds.data_types.grad_accum_dtype: fp32}
    - {zero_stage: [0, 2, 3], precision: fp16, ds.fp16: {initial_scale_power: "${by_device:17,default}", hysteresis: 1}}
    - {zero_stage: 3, ds.torch_autocast: {enabled: true, dtype: bfloat16}}
    - {zero_stage: 2, checkpointing: deepspeed, ds.activation_checkpointing.partition_activations: true}
    - zero_stage: 1
      ds.optimizer: {type: AdamW, params: {lr: 0.001, weight_decay: 0.1, torch_adam: true}}
      ds.scheduler:
        type: OneCycle
        params: {cycle_min_lr: 0.0005, cycle_max_lr: 0.002, cycle_first_step_size: 4, cycle_first_stair_count: 2}
    - driver: [trainer, accelerate]
      zero_stage: 2
      scenario: resume
      ds.optimizer: {type: AdamW, params: {lr: 0.001, torch_adam: true}}
      ds.scheduler: {type: WarmupLR, params.warmup_num_steps: 4}
    - {zero_stage: 2, loop: group_rates, scenario: resume, ds.scheduler: {type: WarmupLR, params.warmup_num_steps: 4}}
    - zero_stage: 2
      loop: group_rates
      ds.scheduler: {type: WarmupCosineLR, params: {warmup_num_steps: 2, total_num_steps: 6}}
    - {zero_stage: 1, ds.scheduler: {type: LRRangeTest, params: {lr_range_test_step_size: 2, lr_range_test_staircase: true}}}
    - {zero_stage: 1, ds.scheduler: {type: WarmupDecayLR, params: {warmup_num_steps: 2, total_num_steps: 6}}}
    - {zero_stage: 2, offload: optimizer, grad_accum: 2, ds.managed_gradient_accumulation: false}
    - {zero_stage: 2, checkpointing: deepspeed_non_reentrant, ds: {comms_logger.enabled: true, flops_profiler.enabled: true}}
    - {zero_stage: 2, scenario: resume, ds.checkpoint.writer: {type: python, data_parallel: replica}}
  subsystems:
    - {parallel: autoep, model: tiny-moe, zero_stage: 1, nodes: 2, scenario: resume, resume_from: universal}
    - {parallel: [pipeline, ulysses], model: tiny-tied, zero_stage: 1, grad_accum: 2, scenario: resume}
    - {parallel: [autoep, moe], model: tiny-moe, zero_stage: 1, grad_accum: 2, scenario: resume}
  fsdp:
    - {parallel: fsdp, driver: [trainer, accelerate], grad_accum: 2}
    - {parallel: fsdp2, driver: [trainer, accelerate], adapter: lora, precision: bf16}
    - {parallel: fsdp2, driver: trainer, scenario: resume, trainer.fsdp_config.state_dict_type: SHARDED_STATE_DICT}
    - {parallel: fsdp, driver: trainer, adapter: lora}
    - parallel: fsdp2
      driver: trainer
      model: tiny-tied
      scenario: export
      trainer.fsdp_config: {cpu_ram_efficient_loading: true, activation_checkpointing: true}
  trl:
    - {driver: sft, zero_stage: 2, rows: padded, trainer: {packing: true, max_length: 64}}
    - {driver: [sft, dpo], rows: padded, grad_accum: 2}
    - {driver: [sft, dpo], rows: padded, zero_stage: 2, loop: chat_dataset, adapter: lora, scenario: export}
    - {driver: sft, rows: padded, parallel: fsdp2, loop: iterable_dataset, trainer: {padding_free: true, max_length: null}}
    - {driver: dpo, rows: padded, loop: chat_dataset, trainer.precompute_ref_log_probs: true}
    - {driver: sft, model: ["tiny:llava", tiny-moe], rows: padded, zero_stage: 2}
    - {driver: sft, loop: [formatted_dataset, training_arguments], zero_stage: 2}
    - {driver: [sft, dpo], rows: padded, loop: model_path}
    - {driver: [sft, dpo], rows: padded, zero_stage: 2, loop: peft_model, adapter: lora}
    - {driver: dpo, rows: padded, parallel: fsdp2, loop: implicit_prompt}
  peft:
    - {adapter: lora, scenario: export, loop: second_adapter, peft.modules_to_save: [[lm_head]]}
    - {adapter: lora, loop: merged_adapter}
    - {adapter: lora, scenario: export, peft: {use_dora: true, use_rslora: true, target_modules: [[embed_tokens, v_proj]]}}
    - {adapter: lora, scenario: export, zero_stage: 2, model: tiny-tied, peft.trainable_token_indices: [[32, 97]]}
    - {adapter: lora, model: tiny-moe, peft: {target_modules: [[q_proj]], target_parameters: [[mlp.experts.down_proj]]}}
    - adapter: lora
      scenario: export
      zero_stage: 2
      peft: {rank_pattern.q_proj: 2, alpha_pattern.v_proj: 3, modules_to_save: [[norm, input_layernorm]]}
    - {adapter: lora, scenario: export, zero_stage: 2, task: sequence_classification}
    - {adapter: lora, scenario: export, zero_stage: 2, model: "tiny:t5", rows: padded}
    - {adapter: lora, scenario: export, zero_stage: 2, model: "tiny:llava", peft.target_modules: [[patch_embedding, q_proj]]}
    - {adapter: lora, zero_stage: 2, model: "tiny:gemma3_text", peft.target_modules: [[embed_tokens, q_proj]]}
    - {adapter: lora, scenario: resume, zero_stage: 2, driver: trainer, checkpointing: reentrant}
    - {adapter: prefix_tuning, scenario: generate, zero_stage: 2}
    - {adapter: lora, optimizer: loraplus, zero_stage: 2}
    - {adapter: lora, optimizer: lorafa, parallel: ddp, driver: accelerate}
    - {adapter: [ia3, loha, lokr, oft, vera, ln_tuning, trainable_tokens], scenario: export, zero_stage: 2}
    - {adapter: [prefix_tuning, prompt_tuning], scenario: export, zero_stage: 2, rows: padded}
