# The release sweep, and all that did not fit in it or that needs a compiler or further packages.
defaults:
  - release
  - _self_
matrix:
  offload: [none, optimizer, param, all, nvme]
  optimizer: [adamw, sgd, deepspeed]
  parallel: [zero, ddp, fsdp2, tp, autotp]
  schedule: [warmup, constant]
on_gpus:
  adapter: [qlora]
  attention: [flash]
  quantize: [weights, gradients]
exclude:
  - {overlap_comm: false, zero_stage: "<3"}  # as in release
  - {offload: nvme, resume_from: universal}  # DeepSpeed does not convert the swapped files
from_schema: true
optional:
  more_loops:
    - zero_stage: [0, 1, 2, 3]
      grad_accum: 2
      loop: [two_forwards, module_forward, no_grad_forward, own_loss, outside_weight, two_backwards, output_backward,
             gathered_weights, rebuilt_engine, reloaded_weights, engine_reports, short_lived_engines,
             larger_micro_batches, frozen_layers, extra_parameters, added_tokens, group_rates, tiled_mlp, tiled_loss,
             deepspeed_loader, uneven_epochs, generation, own_rate]
    - {zero_stage: [1, 2], grad_accum: 2, offload: [none, optimizer], loop: [coalesced, edited_state]}
    - {zero_stage: [2, 3], loop: offloaded_states, optimizer: deepspeed}
    - {zero_stage: [0, 3], loop: compiled}
    - {driver: [trainer, accelerate], grad_accum: 2, loop: [own_loss, frozen_layers, added_tokens, iterable_dataset]}
    - {driver: [trainer, accelerate], grad_accum: 2, parallel: [ddp, fsdp2], loop: [uneven_epochs, extra_parameters]}
    - {driver: accelerate, zero_stage: [1, 2], grad_accum: 2, loop: plugin_arguments}
  more_defaults:
    - {defaults: library, driver: [engine, trainer], zero_stage: [0, 1], precision: [fp32, bf16]}
    - {defaults: library, driver: [sft, dpo], scenario: [train, resume]}
    - {defaults: library, model: tiny-moe}
  more_keys:
    - {zero_stage: [0, 1, 2, 3], precision: fp16, scenario: resume, optimizer: [adamw, deepspeed]}
    - zero_stage: 1
      precision: bf16
      grad_accum: 2
      scenario: [export, resume]
      ds: {data_types.grad_accum_dtype: fp32, bf16.immediate_grad_update: true}
    - {zero_stage: 1, precision: bf16, scenario: resume, resume_from: universal, ds.data_types.grad_accum_dtype: fp32}
    - {zero_stage: [1, 2, 3], offload: optimizer, grad_accum: 2, ds.managed_gradient_accumulation: false}
    - {zero_stage: [2, 3], scenario: resume, ds.checkpoint.writer: {type: python, data_parallel: [default, replica]}}
    - zero_stage: 2
      scenario: [train, resume]
      loop: gathered_weights
      ds.checkpoint.writer: {type: python, data_parallel: replica, decoupled: [false, true]}
    - {zero_stage: 3, offload: nvme, loop: reloaded_weights}
    - {zero_stage: 2, precision: fp16, driver: engine_autograd}
    - {zero_stage: [2, 3], checkpointing: [deepspeed, deepspeed_non_reentrant]}
    - zero_stage: [1, 3]
      offload: [none, optimizer]
      ds: {optimizer: {type: Muon, params.lr: 0.001}, zero_optimization.reduce_scatter: false}
    - zero_stage: [2, 3]
      scenario: resume
      ds: {optimizer: {type: Muon, params: {lr: 0.001, ns_method: standard}}, zero_optimization.reduce_scatter: false}
  more_subsystems:
    - {parallel: pipeline, zero_stage: [0, 1], nodes: [1, 2], grad_accum: 4, checkpointing: [none, deepspeed]}
    - {parallel: pipeline, zero_stage: 1, precision: bf16, grad_accum: 4}
    - {parallel: ulysses, zero_stage: [2, 3]}
    - {parallel: autoep, model: tiny-moe, zero_stage: [0, 2, 3], scenario: resume}
    - {parallel: autoep, model: tiny-moe, zero_stage: 3, nodes: 2, scenario: resume, resume_from: universal}
    - {parallel: moe, model: tiny-moe, zero_stage: [0, 2], nodes: [1, 2], scenario: resume}
  more_fsdp:
    - {parallel: fsdp, scenario: [train, resume], precision: [fp32, bf16]}
    - {parallel: fsdp2, driver: [sft, dpo], scenario: resume}
    - {parallel: fsdp2, driver: trainer, trainer.fsdp_config: {activation_checkpointing: true, reshard_after_forward: false}}
  more_trl:
    - {driver: [sft, dpo], adapter: lora, scenario: export}
    - {driver: sft, rows: padded, parallel: ddp, loop: tokenized_dataset}
    - {driver: sft, loop: chat_dataset, trainer.assistant_only_loss: true}
    - {driver: sft, zero_stage: 2, trainer.loss_type: [dft, nll]}
    - {driver: sft, zero_stage: 2, rows: padded, trainer: {packing: true, packing_strategy: wrapped, max_length: 64}}
    - {driver: dpo, zero_stage: 2, rows: padded, model: ["tiny:llava", tiny-moe]}
    - {driver: dpo, zero_stage: 2, trainer.precompute_ref_log_probs: true}
    - {driver: dpo, zero_stage: 2, trainer.loss_type: [ipo, sft]}
    - {driver: dpo, trainer: {sync_ref_model: true, ref_model_sync_steps: 2}}
  more_peft:
    - {adapter: [ia3, loha, lokr, oft, vera, ln_tuning, trainable_tokens], scenario: export, zero_stage: 3}
    - {adapter: [prefix_tuning, prompt_tuning, p_tuning], driver: [engine, trainer]}
    - {adapter: lora, optimizer: loraplus}
    - {adapter: [lora, ia3, loha, lokr], zero_stage: 2, loop: merged_adapter}
    - adapter: lora
      scenario: export
      zero_stage: 2
      peft: {peft_type: [BOFT, C3A, FOURIERFT, HRA, MISS, RANDLORA, ROAD, SHIRA, VBLORA], target_modules: [[q_proj, v_proj]]}
    - {adapter: lora, zero_stage: 2, peft.init_lora_weights: [pissa, olora]}
    - {adapter: lora, scenario: export, model: tiny-odd, zero_stage: 2, peft: {bias: all, lora_bias: true, target_modules: [[up_proj]]}}
    - {adapter: lora, scenario: export, model: tiny-tied, peft: {modules_to_save: [[embed_tokens]], ensure_weight_tying: true}}
  adapters_elsewhere:
    - {driver: sft, zero_stage: 2, rows: padded, adapter: [prefix_tuning, prompt_tuning, ia3, trainable_tokens]}
    - {driver: trainer, parallel: fsdp2, scenario: resume, adapter: [lora, trainable_tokens]}
    - driver: dpo
      zero_stage: 2
      model: tiny-moe
      adapter: lora
      loop: peft_model
      peft: {target_modules: [[q_proj]], target_parameters: [[mlp.experts.down_proj]]}
    - {adapter: lora, zero_stage: 2, model: tiny-moe, peft: {layers_to_transform: [[1]], target_modules: [[q_proj]]}}
