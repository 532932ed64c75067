# Fixes drawn at random from the histories of DeepSpeed, accelerate, peft and TRL. docs/reach.md says how.
# The labels and the triggers are model-labelled. `lines` has, by function, a digest of each line that the fix wrote.
# `beside` has releases of about the fix's date. Do not shape a sweep by those that are set aside.
read:
- package: deepspeed
  commit: a44fb58f134a
  bad: 0.18.5
  good: 0.18.6
  beside: {}
  trigger: Train with AutoTP using custom partition patterns (e.g. use_default_specs false), or call tp_model_init and then
    initialize without an mpu.
  lines:
    deepspeed/module_inject/auto_tp.py:AutoTP._replace_with_config: '0170'
    deepspeed/module_inject/auto_tp.py:AutoTP._create_row_parallel_layer: 3471 974c
    deepspeed/module_inject/auto_tp.py:AutoTP._create_column_parallel_layer: 3471 1b45 d8b9 4d38
    deepspeed/module_inject/auto_tp.py:AutoTP._replace_module: 6436 e066 e660 dfa3 fd8b e998 e4f0 e594 0f2c 122c eaed 936e
      8e3c 5b95 eac0
    deepspeed/runtime/tensor_parallel/init_utils.py:merge_tp_model_init_into_config: 60aa
- package: deepspeed
  commit: c069ceb30c2e
  bad: 0.18.2
  good: 0.18.3
  beside: {}
  trigger: With ZeRO++ secondary partitions (zero_hpz_partition_size above 1), load weights under GatheredParameters or load
    a ZeRO checkpoint, then train.
  lines:
    deepspeed/runtime/zero/partition_parameters.py:Init._partition: ef3b
    deepspeed/runtime/zero/partition_parameters.py:Init._partition_param_sec: ab6f
    deepspeed/runtime/zero/stage3.py:DeepSpeedZeroOptimizer_Stage3.checkpoint_event_epilogue: a484
- package: deepspeed
  commit: 78edd6f771f5
  bad: 0.18.2
  good: 0.18.3
  beside: {}
  trigger: Initialize ZeRO-3 with NVMe offload so that a batch of fp16 parameters being swapped in has nothing to read from
    disk.
  lines:
    deepspeed/runtime/swap_tensor/optimizer_utils.py:OptimizerSwapper._swap_in_fp16_params: '6382'
- package: peft
  commit: e611abe9e137
  bad: 0.19.1
  good: 0.20.0
  beside:
    transformers: 5.10.1
    accelerate: 1.14.0
  trigger: Save one adapter of a model that also holds another adapter whose name contains the first one's name.
  lines:
    peft/utils/save_and_load.py:_filter_state_dict_for_adapter_name: 2274 c87d 81cd fd60
    peft/utils/save_and_load.py:get_peft_model_state_dict: 6ba1 6e0c 71d1 14a2 bf56 be8e ec44 e205
- package: deepspeed
  commit: b39e07a71768
  bad: 0.19.5
  good: null
  beside: {}
  trigger: Load or resume a checkpoint with Ulysses sequence parallelism of size above 1.
  lines:
    deepspeed/runtime/engine.py:DeepSpeedEngine._configure_distributed_model: ab59 2dd6 05d8
    deepspeed/runtime/engine.py:DeepSpeedEngine.load_moe_state_dict: c52a 8a86 edb9 2bde 961d ce77 9468 761b 0e1f
    deepspeed/runtime/engine.py:DeepSpeedEngine._get_zero_ckpt_name: f9cf
    deepspeed/runtime/engine.py:DeepSpeedEngine._get_ckpt_name: 874f
    deepspeed/runtime/engine.py:DeepSpeedEngine._get_optimizer_ckpt_name: '1379'
    deepspeed/runtime/engine.py:DeepSpeedEngine._get_expert_ckpt_name: c52a 8a86 f3ad b3ba 06e0 1e00
    deepspeed/runtime/engine.py:DeepSpeedEngine._load_checkpoint: 9e4b 4867 3f2f 686f
    deepspeed/runtime/engine.py:DeepSpeedEngine._get_all_zero_checkpoint_names: 71ab
    deepspeed/runtime/engine.py:DeepSpeedEngine._save_moe_checkpoint: 3838 961d ce77 9468 1805
- package: deepspeed
  commit: 2790220d3125
  bad: 0.17.2
  good: 0.17.3
  beside: {}
  trigger: Backpropagate through TiledMLP or the other sequence-tiled compute/loss functions with a batch size above 1.
  lines:
    deepspeed/runtime/sequence_parallel/ulysses_sp.py:SequenceTiledCompute.backward: eee0 b7a2 91a7 6f63 6731
    deepspeed/runtime/sequence_parallel/ulysses_sp.py:TiledMLP.backward: 3057 100a aaab
    deepspeed/runtime/sequence_parallel/ulysses_sp.py:TiledLoss.backward: da2a d8e7
- package: trl
  commit: 976a2c08cc2a
  bad: 0.26.2
  good: 0.27.0
  beside:
    transformers: 4.57.6
    accelerate: 1.12.0
  trigger: Give SFTTrainer a plain TrainingArguments instead of an SFTConfig with transformers 5.
  lines:
    trl/trainer/sft_trainer.py:SFTTrainer.__init__: d362
- package: deepspeed
  commit: d7a3972f8e8f
  bad: 0.19.0
  good: 0.19.1
  beside: {}
  trigger: Under ZeRO-3 with torch 2.5 or later, attach a submodule after deepspeed.initialize and run forward.
  lines:
    deepspeed/runtime/engine.py:DeepSpeedEngine._forward_prologue: 9b9a
    deepspeed/runtime/engine.py:DeepSpeedEngine._forward_epilogue: ed5a
    deepspeed/runtime/zero/parameter_offload.py:ensure_zero_ordered_dict: 33c8 59fb a79e 6d92 363f 912f 3685 13eb 28e4
- package: peft
  commit: 5af0cbe4ee34
  bad: 0.15.2
  good: 0.16.0
  beside:
    transformers: 4.53.3
    accelerate: 1.8.1
  trigger: Add trainable tokens to a model whose embedding is partitioned by DeepSpeed ZeRO-3.
  lines:
    peft/tuners/trainable_tokens/layer.py:TrainableTokensLayer._collect_token_weights: 3900 06ad 4bf1 1b37 bfb2 3ca9 4f96
      e589 f2ab 0946 cc43
    peft/tuners/trainable_tokens/layer.py:TrainableTokensLayer.update_layer: 5d01 dab8 dd7b 9595 166a 72d8 118a e589 3918
- package: peft
  commit: 4d49a3b5cf1c
  bad: 0.19.1
  good: 0.20.0
  beside:
    transformers: 5.10.1
    accelerate: 1.14.0
  trigger: Prefix-tune a Gemma4 model with a transformers version that describes attention shapes through per_layer_config.
  lines:
    peft/peft_model.py:_get_layer_kv_target_shape: ff15 c5d6 df2c 131e 5916 b51c 058f
    peft/utils/other.py:_prepare_prompt_learning_config: 3e44 5e35 4f16 f165 a060 500a 0e7b ed50 1eb0 f96c 8dcc 5516
- package: deepspeed
  commit: 91d14527b6c8
  bad: 0.17.6
  good: 0.18.0
  beside: {}
  trigger: Convert a ZeRO-3 checkpoint with several optimizer sub-groups to a universal checkpoint and resume from it.
  lines:
    deepspeed/checkpoint/ds_to_universal.py:extract_zero_shards_stage3: fe6a 6243 d80d 6e54 22e9
    deepspeed/checkpoint/ds_to_universal.py:_merge_zero3_slice_files: f1c5
    deepspeed/checkpoint/ds_to_universal.py:main: f373 e69f a52d
    deepspeed/runtime/engine.py:DeepSpeedEngine._configure_zero_optimizer: '3264'
    deepspeed/runtime/engine.py:DeepSpeedEngine._return_mics_optimizer: '3264'
    deepspeed/runtime/engine.py:DeepSpeedEngine._get_ckpt_name: 3bdc
    deepspeed/runtime/engine.py:DeepSpeedEngine._get_all_ckpt_names: d14a ae11
    deepspeed/runtime/zero/mics.py:MiCS_Optimizer.__init__: 9c4a
    deepspeed/runtime/zero/stage3.py:DeepSpeedZeroOptimizer_Stage3.__init__: ee00
    deepspeed/runtime/zero/stage3.py:DeepSpeedZeroOptimizer_Stage3.load_state_dict: 138e
    deepspeed/runtime/zero/stage3.py:DeepSpeedZeroOptimizer_Stage3._load_universal_checkpoint: 50c8
    deepspeed/runtime/zero/stage3.py:DeepSpeedZeroOptimizer_Stage3.load_hp_checkpoint_state_from_checkpoint_dir_stage3: 787f
      4e29 218c 453c 7c3f 4cac 7aa7 134c fefb a5ad 9b3a 3f30 59c2 38d1 012d 2f8a 2fd7 5a5c e80a 6d19 36cb 08f1 f111
- package: peft
  commit: 1e2d6b583240
  bad: 0.14.0
  good: 0.15.0
  beside:
    transformers: 4.48.3
    accelerate: 1.3.0
  trigger: Load an adapter checkpoint by Hub id in offline mode from a custom cache_dir.
  lines:
    peft/utils/save_and_load.py:load_peft_weights: f6b9 4ad8
- package: peft
  commit: 9b8cf2a0c31c
  bad: 0.17.1
  good: 0.18.0
  beside:
    transformers: 4.57.6
    accelerate: 1.12.0
  trigger: Train LoRA or trainable tokens on an embedding layer that scales its output (e.g. Gemma3's embed_scale).
  lines:
    peft/tuners/lora/layer.py:Embedding._mixed_batch_forward: f5b8 6af1 115b 185f 4a20
    peft/tuners/lora/layer.py:Embedding.forward: f5b8 6af1 115b 185f c129
    peft/tuners/trainable_tokens/layer.py:TrainableTokensLayer.forward_adapters: f5b8 115b 8552
    peft/tuners/tuners_utils.py:BaseTunerLayer._get_embed_scale: 82b5 0afd c5d6 59b1 bfaf a951 a705 f78d b204 9522
- package: deepspeed
  commit: 67b9e212db77
  bad: 0.19.0
  good: 0.19.1
  beside: {}
  trigger: Apply a torch.func transform (grad, grad_and_value, vmap) to a model running under ZeRO-3.
  lines:
    deepspeed/runtime/zero/linear.py:_is_autocast_enabled: f229 bed6 85ee 200f d71c 0087
    deepspeed/runtime/zero/linear.py:_get_autocast_dtype: 211c bed6 986d 200f d71c c5d6
    deepspeed/runtime/zero/linear.py:LinearFunctionForZeroStage3.setup_context: efd5 bb73 2651 839a c9c9
    deepspeed/runtime/zero/linear.py:LinearFunctionForZeroStage3.backward: efd5 b1d6 1efd 7996
    deepspeed/runtime/zero/linear.py:zero3_linear_wrap: 2de3
    ? deepspeed/runtime/zero/parameter_offload.py:DeepSpeedZeRoOffload._register_deepspeed_module.PreBackwardFunctionForModule.forward
    : 351e
    ? deepspeed/runtime/zero/parameter_offload.py:DeepSpeedZeRoOffload._register_deepspeed_module.PostBackwardFunctionModule.forward
    : '7893'
    ? deepspeed/runtime/zero/parameter_offload.py:DeepSpeedZeRoOffload._register_deepspeed_module.PostBackwardFunctionModule.setup_context
    : 5445 2b60
- package: peft
  commit: da998c8f1eb9
  bad: 0.14.0
  good: 0.15.0
  beside:
    transformers: 4.48.3
    accelerate: 1.3.0
  trigger: Load an adapter checkpoint with several modules_to_save entries where one name is a substring of another.
  lines:
    peft/utils/save_and_load.py:set_peft_model_state_dict: bd84 59df bf4c 69ba
set_aside:
- package: deepspeed
  commit: 0e3209a16ba5
  bad: 0.16.8
  good: 0.16.9
  beside: {}
  trigger: Set up AutoTP training so that a tensor-parallel layer is converted to a string while its weight is None or ZeRO-3
    partitioned.
  lines:
    deepspeed/module_inject/layers.py:TensorParallel_Layer.extra_repr: 33f7 dfff 4657 9157 084b
- package: trl
  commit: 9e5e60c9334d
  bad: 0.23.1
  good: 0.24.0
  beside:
    transformers: 4.56.2
    accelerate: 1.10.1
  trigger: Fine-tune a vision-language model with SFTTrainer on a text-only dataset.
  lines:
    trl/trainer/sft_trainer.py:SFTTrainer.__init__: 24de cc5f 1820 7532 35a5 4347 6754 cd0d
    trl/trainer/sft_trainer.py:SFTTrainer._prepare_dataset.tokenize_fn: 62f1 863b 7199 6461 04ee a81f 8436 1b8f 233a 4079
    trl/trainer/sft_trainer.py:SFTTrainer._set_signature_columns_if_needed: af54
- package: trl
  commit: 4a3b58447c75
  bad: 0.25.1
  good: 0.26.0
  beside:
    transformers: 4.57.6
    accelerate: 1.12.0
  trigger: Train with SFTTrainer under context or sequence parallelism, where batches carry shift_labels but no labels.
  lines:
    trl/trainer/sft_trainer.py:SFTTrainer.compute_loss: 5d8c
- package: deepspeed
  commit: 1393f75dca8c
  bad: 0.18.4
  good: 0.18.5
  beside: {}
  trigger: Train in bf16 with a configuration that should select BF16_Optimizer (e.g. ZeRO stage 1 with fp32 gradient accumulation).
  lines:
    deepspeed/runtime/base_optimizer.py:ZeROOptimizer.scale_if_loss: c8a7
    deepspeed/runtime/bf16_optimizer.py:BF16_Optimizer.__init__: 633f 20e3 66ca
- package: accelerate
  commit: beed693e4f58
  bad: 1.12.0
  good: 1.13.0
  beside:
    transformers: 5.2.0
  trigger: Call Accelerator.prepare with tensor parallelism enabled on a model none of whose parameters are DTensors.
  lines:
    accelerate/accelerator.py:Accelerator._prepare_tp: 75b2 19a6 13e3 7c5c fd4a 4cc5 4d97
- package: trl
  commit: 2ee6fd369f36
  bad: 0.15.2
  good: 0.16.0
  beside:
    transformers: 4.51.3
    accelerate: 1.6.0
  trigger: Run an SFTTrainer training step under accelerate, where the token count is gathered as a plain Python int.
  lines:
    trl/trainer/sft_trainer.py:SFTTrainer.compute_loss: edd8
- package: trl
  commit: 0591272afec0
  bad: 1.6.0
  good: 1.7.0
  beside:
    transformers: 5.10.1
    accelerate: 1.14.0
  trigger: Pass a PeftModel whose LoRA config uses target_parameters to the DPO, KTO, GRPO or RLOO trainer with a reference
    needed but no ref_model.
  lines:
    trl/experimental/kto/kto_trainer.py:KTOTrainer.__init__: 8dba 6d5c 4cc5 ba02
    trl/trainer/dpo_trainer.py:DPOTrainer.__init__: 8dba 6d5c 4cc5 ba02
    trl/trainer/grpo_trainer.py:GRPOTrainer.__init__: 8dba 6d5c 4cc5 ba02
    trl/trainer/rloo_trainer.py:RLOOTrainer.__init__: 8dba 6d5c 4cc5 ba02
- package: peft
  commit: d5f5e35cc6cb
  bad: 0.14.0
  good: 0.15.0
  beside:
    transformers: 4.51.3
    accelerate: 1.6.0
  trigger: Load an adapter's saved config through the generic PeftConfig.from_pretrained when it holds a key this PEFT version
    does not know, so method-specific settings such as the LoRA rank are dropped.
  lines:
    peft/config.py:PeftConfigMixin.from_peft_type: 4a3e
- package: accelerate
  commit: 6b61a373a2b4
  bad: 1.7.0
  good: 1.8.0
  beside:
    transformers: 4.53.3
  trigger: Train through accelerate's DeepSpeed integration with torch.compile and use_regional_compilation enabled.
  lines:
    accelerate/accelerator.py:Accelerator._prepare_deepspeed: '4401'
    accelerate/utils/other.py:is_repeated_blocks: '3006'
    accelerate/utils/other.py:has_repeated_blocks: 25d5 903c 4e06 47ba c9cf
    accelerate/utils/other.py:compile_regions_deepspeed: 67eb 02f3 31aa 2d51 b7b0 472a 3387 0458
- package: trl
  commit: c0854c32c97c
  bad: 0.15.2
  good: 0.16.0
  beside:
    transformers: 4.48.3
    accelerate: 1.3.0
  trigger: Evaluate during DPO, CPO, ORPO, KTO or BCO training with compute_metrics set, so prediction_step must return logits.
  lines:
    trl/trainer/bco_trainer.py:BCOTrainer.prediction_step: f1ff 01b7 428a e612 365b 54df fb15
    trl/trainer/cpo_trainer.py:CPOTrainer.prediction_step: 54df fb15
    trl/trainer/dpo_trainer.py:DPOTrainer.prediction_step: 54df fb15
    trl/trainer/kto_trainer.py:KTOTrainer.prediction_step: f1ff 01b7 428a e612 365b 54df fb15
    trl/trainer/orpo_trainer.py:ORPOTrainer.prediction_step: 54df fb15
- package: peft
  commit: 9708beebb8ff
  bad: 0.19.1
  good: 0.20.0
  beside:
    transformers: 5.10.1
    accelerate: 1.14.0
  trigger: Set layers_to_transform on a model with nested numbered modules, such as MoE experts, and target modules inside
    them.
  lines:
    peft/tuners/tuners_utils.py:check_target_module_exists: 59ec 231c
- package: peft
  commit: 8695f0f2e256
  bad: 0.18.1
  good: 0.19.0
  beside:
    transformers: 5.2.0
    accelerate: 1.12.0
  trigger: Disable or switch adapters on a PEFT model wrapped in FSDP during training.
  lines:
    peft/tuners/tuners_utils.py:BaseTunerLayer.enable_adapters: fd3d 7c66 c185
    peft/tuners/tuners_utils.py:BaseTunerLayer.set_adapter: 4149 dfe9
    peft/tuners/tuners_utils.py:BaseTunerLayer.set_requires_grad: '8453'
    peft/utils/other.py:_set_layer_requires_grad: 736b 6f73 2013 64c3 34da dab8
    peft/utils/other.py:AuxiliaryTrainingWrapper.set_requires_grad: '8453'
    peft/utils/other.py:ModulesToSaveWrapper.update: 5a3d
    peft/utils/other.py:ModulesToSaveWrapper.enable_adapters: 5a3d a959 21b2
    peft/utils/other.py:ModulesToSaveWrapper.set_adapter: 620c 72ba
- package: peft
  commit: 1c853eaaad4c
  bad: 0.16.0
  good: 0.17.0
  beside:
    transformers: 4.53.3
    accelerate: 1.8.1
  trigger: Train with trainable tokens under FSDP and save or resume the adapter checkpoint.
  lines:
    peft/utils/save_and_load.py:get_peft_model_state_dict: e1c7 df84
    peft/utils/save_and_load.py:set_peft_model_state_dict: e1c7 df84
- package: trl
  commit: f15399d3d34a
  bad: 0.23.1
  good: 0.24.0
  beside:
    transformers: 4.57.6
    accelerate: 1.12.0
  trigger: Train with SFTTrainer and a prompt-learning PEFT adapter, notably prefix tuning, whose logits have no virtual-token
    positions.
  lines:
    trl/trainer/sft_trainer.py:SFTTrainer.compute_loss: 7f38 b495 a41f a5cf
- package: deepspeed
  commit: d7d4eebc30a5
  bad: 0.18.3
  good: 0.18.4
  beside: {}
  trigger: Train with variable batch sizes (dynamic batching) and lr_scaling_method 'sqrt'.
  lines:
    deepspeed/runtime/data_pipeline/data_sampling/variable_batch_size_and_lr.py:scale_lr: 140b
