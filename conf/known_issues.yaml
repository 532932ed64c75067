# Faults in released libraries. An entry explains a finding and names the release that ends it; it never stops the
# finding from blocking. A waivers file has the same form: see docs/waivers.md.
# A range says where the entry applies. It is not a claim that every release in it was tried. A verdict says that an
# upgrade into the range brings the fault, so begin it where the fault began, or at the oldest release that runs.

- title: hpZ computes with a stale second shard of weights loaded under zero.Init
  versions: {deepspeed: ">=0.14.4,<0.18.3"}
  when: {zero_stage: 3, hpz: ">1"}
  symptom: {signal: loss, step: 1, also: [loss, grad_norm, gradients, update, optimizer, weights, replicas]}
  fixed_in: deepspeed 0.18.3
  link: https://github.com/deepspeedai/DeepSpeed/issues/7164

- title: ZeRO-2 loses micro-batch gradients under accumulation
  versions: {deepspeed: ">=0.17.6,<0.18.3"}
  when: {zero_stage: 2, grad_accum: ">1"}
  symptom: {signal: grad_norm, step: 1, also: [loss, grad_norm, gradients, update, optimizer]}
  fixed_in: deepspeed 0.18.3
  link: https://github.com/deepspeedai/DeepSpeed/issues/7718

- title: Gradients are divided by the accumulation count twice
  versions: {deepspeed: ">=0.18.3,<0.19.6"}
  when: {zero_stage: "<3", grad_accum: ">1"}
  symptom: {signal: grad_norm, factor: 1/grad_accum, also: [loss, grad_norm, gradients, update, optimizer]}
  fixed_in: deepspeed 0.19.6

- title: Stage 0 in bf16 never clears its gradients
  versions: {deepspeed: ">=0.18.4,<0.18.6"}
  when: {zero_stage: 0, precision: bf16}
  symptom: {signal: grad_norm, also: [loss, gradients, update, optimizer]}
  fixed_in: deepspeed 0.18.6
  link: https://github.com/deepspeedai/DeepSpeed/issues/7839

- title: Stage 0 in half precision takes an optimizer step on zero gradients at start-up
  versions: {deepspeed: ">=0.18.6"}
  when: {zero_stage: 0, precision: [bf16, fp16]}
  symptom: {signal: weights, step: 1, also: [loss, grad_norm, gradients, update, optimizer, generate]}

- title: loss.backward() under accumulation gives gradients that are too small by the accumulation count
  versions: {deepspeed: ">=0.18.3"}
  when: {driver: engine_autograd, zero_stage: [1, 2], grad_accum: ">1"}
  symptom: {signal: grad_norm, factor: 1/grad_accum, also: [loss, gradients, update, optimizer]}

- title: loss.backward() followed by engine.step() raises KeyError
  versions: {deepspeed: "<0.18.3"}
  when: {driver: engine_autograd}
  symptom: {signal: crash, message: "KeyError: 0"}
  fixed_in: deepspeed 0.18.3

- title: A second model cannot be loaded under zero.Init with hpZ
  versions: {deepspeed: ">=0.14.4"}
  when: {scenario: two_models, hpz: ">1"}
  symptom: {signal: crash, message: ZeRO parameter intra parallel group is already initialized}

- title: A universal checkpoint at stage 3 gives every parameter group the first one's settings and step counter
  versions: {deepspeed: ">=0.14.5"}
  when: {scenario: resume, resume_from: universal, zero_stage: 3}
  symptom: {signal: resume}

- title: hpZ cannot place its second shard when parameters are offloaded to NVMe
  versions: {deepspeed: ">=0.14.4"}
  when: {offload: nvme, hpz: ">1"}
  symptom: {signal: crash, message: "at start of device string: nvme"}

- title: Trainer.train() fails after an evaluate() under ZeRO-3
  versions: {transformers: ">=4.45"}
  when: {driver: trainer, scenario: eval_first, zero_stage: 3}
  symptom: {signal: crash, message: "'weight' must be 2-D"}

- title: Trainer.evaluate() before train() is refused below ZeRO-3
  versions: {transformers: ">=4.45"}
  when: {driver: trainer, scenario: eval_first, zero_stage: "<3"}
  symptom: {signal: crash, message: ZeRO inference only makes sense with ZeRO Stage 3}

- title: Resuming at stage 0 in bf16 goes wrong from the second step
  versions: {deepspeed: "==0.18.4"}
  when: {zero_stage: 0, precision: bf16, scenario: resume}
  symptom: {signal: resume}
  fixed_in: deepspeed 0.18.6
  link: https://github.com/deepspeedai/DeepSpeed/issues/7786

- title: DeepSpeed cannot read its own checkpoints now that torch.load defaults to weights_only
  versions: {deepspeed: "<0.16.0", torch: ">=2.6"}
  when: {scenario: [resume, export]}
  symptom: {signal: crash, message: Weights only load failed}
  fixed_in: deepspeed 0.16.0

- title: zero_to_fp32 writes uninitialised memory
  versions: {deepspeed: "==0.16.0"}
  when: {scenario: export}
  symptom: {signal: export, message: zero_to_fp32}
  fixed_in: deepspeed 0.16.1
  link: https://github.com/deepspeedai/DeepSpeed/issues/6792

- title: At stage 1, zero_to_fp32 leaves out the frozen weights
  versions: {deepspeed: ">=0.14.4"}
  when: {scenario: export, zero_stage: 1, adapter: [lora, qlora]}
  symptom: {signal: export, message: zero_to_fp32}

- title: The all-gather after a step raises on the CPU
  versions: {deepspeed: ">=0.18.7,<0.19.0"}
  when: {zero_stage: [1, 2]}
  symptom: {signal: crash, message: is a view and}
  fixed_in: deepspeed 0.19.0
  link: https://github.com/deepspeedai/DeepSpeed/issues/7948

- title: With kernels installed, a second ZeRO-3 engine breaks the first one's forward pass
  versions: {transformers: ">=5.0.0,<5.5.4"}
  when: {zero_stage: 3, scenario: two_models}
  symptom: {signal: crash, message: pop from an empty deque}
  fixed_in: transformers 5.5.4
  link: https://github.com/huggingface/transformers/issues/45137

- title: Trainer counts one token too many in each row
  versions: {transformers: ">=4.49.0,<5.10.1"}
  when: {driver: trainer}
  symptom: {signal: loss, step: 1, shape: factor, also: [loss, grad_norm, gradients, update, optimizer]}
  fixed_in: transformers 5.10.1
  link: https://github.com/huggingface/transformers/issues/46204

- title: from_config under ZeRO-3 skips the model's initialiser
  versions: {transformers: ">=5.2.0,<5.3.0"}
  when: {scenario: init, zero_stage: 3}
  symptom: {signal: init}
  fixed_in: transformers 5.3.0
  link: https://github.com/huggingface/transformers/issues/44236

- title: The router loss takes the softmax of probabilities, so its gradient is wrong
  versions: {transformers: ">=5.0.0,<5.6.0"}
  when: {router_loss: true}
  symptom: {signal: loss, step: 1, also: [loss, grad_norm, gradients, update, optimizer]}
  fixed_in: transformers 5.6.0
  link: https://github.com/huggingface/transformers/issues/45120

- title: Trainer counts the router loss once for each micro-batch of a step, on all ranks
  versions: {transformers: ">=4.46"}
  when: {driver: trainer}
  symptom:
    signal: loss
    message: once for each micro-batch of a step
    also: [loss, grad_norm, gradients, update, optimizer, generate]
  link: https://github.com/huggingface/transformers/issues/48690

- title: Trainer adds up the micro-batches' mean losses, since the model takes num_items_in_batch and ignores it
  versions: {transformers: ">=4.46"}
  when: {driver: trainer}
  architectures: ["*ForMaskedLM", "*ForConditionalGeneration", "*Classification", "*ForCTC"]
  symptom: {signal: loss, message: The factor equals, also: [loss, grad_norm, gradients, update, optimizer]}

- title: Trainer counts one token too many in each row of GPT-2
  versions: {transformers: ">=4.49.0"}
  when: {driver: trainer}
  architectures: [GPT2LMHeadModel]
  symptom: {signal: loss, step: 1, also: [loss, grad_norm, gradients, update, optimizer]}

- title: The model's initialiser reads the shape of a weight that zero.Init has already split
  versions: {transformers: ">=4.45"}
  when: {zero_stage: 3}
  symptom: {signal: crash, message: ", in _init_weights"}

- title: Under ZeRO-3, a checkpoint's fused weights cannot be split as they are loaded
  versions: {transformers: ">=4.45"}
  when: {zero_stage: 3}
  symptom: {signal: crash, message: Failed to apply weight conversion}

- title: Under ZeRO-3, the experts of Qwen3-VL-MoE are loaded in the wrong shape
  versions: {transformers: ">=4.45"}
  when: {zero_stage: 3}
  architectures: [Qwen3VLMoe*]
  symptom: {signal: crash, message: size mismatch for}

- title: Under ZeRO-3, the last norm of DeepSeek-V4 is not loaded
  versions: {transformers: ">=4.45"}
  when: {zero_stage: 3}
  architectures: [DeepseekV4*]
  symptom: {signal: weights, tensor: model.norm.weight, also: [loss, grad_norm, gradients, update, optimizer]}

- title: from_pretrained makes fixed position embeddings trainable, except under ZeRO-3
  versions: {transformers: ">=4.45"}
  when: {adapter: none}
  symptom: {signal: gradients, tensor: embed_positions, also: [loss, grad_norm, update, optimizer]}

- title: from_pretrained makes the layers that Idefics freezes trainable, except under ZeRO-3
  versions: {transformers: ">=4.45"}
  when: {zero_stage: 3}
  architectures: [IdeficsFor*]
  symptom: {signal: gradients, shape: frozen, also: [loss, grad_norm, update, optimizer]}

- title: Stage 0 in half precision counts an optimizer step at start-up
  versions: {deepspeed: ">=0.18.6"}
  when: {zero_stage: 0, precision: [bf16, fp16]}
  symptom: {signal: optimizer, step: 1, message: count of steps, also: [loss, grad_norm, gradients, update, optimizer]}

- title: Stage 0 in fp16 divides the gradients by a loss scale that it never applied
  versions: {deepspeed: ">=0.18.3"}
  when: {zero_stage: 0, precision: fp16}
  symptom: {signal: grad_norm, step: 1, shape: factor, also: [loss, grad_norm, gradients, update, optimizer]}
  link: https://github.com/deepspeedai/DeepSpeed/pull/8393

- title: TiledFusedLogitsLoss does not scale the output layer's gradient by what is done to the loss afterwards
  versions: {deepspeed: ">=0.17.4"}
  when: {loop: tiled_loss}
  symptom: {signal: grad_norm, step: 1, also: [loss, grad_norm, gradients, update, optimizer]}

- title: Ulysses, used as its tutorial shows, multiplies the gradients by the number of ranks
  versions: {deepspeed: ">=0.17.0"}
  when: {parallel: ulysses}
  symptom: {signal: grad_norm, factor: world_size, also: [loss, grad_norm, gradients, update, optimizer]}
  link: https://github.com/deepspeedai/DeepSpeed/issues/5248

- title: A pipeline at stage 0 in fp32 clips by the norm of its first stage's gradients alone
  versions: {deepspeed: ">=0.14.4"}
  when: {parallel: pipeline, zero_stage: 0, precision: fp32, clipping: active}
  symptom: {signal: loss, shape: drift, also: [loss, grad_norm, update, optimizer]}

- title: With the optimizer offloaded, gradients set by safe_set_full_grad are clipped by the norm of the old ones
  versions: {deepspeed: ">=0.15.3"}
  when: {loop: edited_state, offload: optimizer, zero_stage: [1, 2]}
  symptom: {signal: grad_norm, step: 3, also: [loss, grad_norm, update, optimizer]}

- title: DeepSpeed's non-reentrant checkpointing finds empty weights in the backward pass under ZeRO-3
  versions: {deepspeed: ">=0.14.4"}
  when: {checkpointing: deepspeed_non_reentrant, zero_stage: 3}
  symptom: {signal: crash, message: The size of tensor a (0)}
  link: https://github.com/deepspeedai/DeepSpeed/issues/4595

- title: zero_to_fp32 cannot read a stage-1 checkpoint in bf16 with gradients accumulated in fp32
  versions: {deepspeed: ">=0.14.4"}
  when: {scenario: export, zero_stage: 1, precision: bf16, ds.data_types.grad_accum_dtype: fp32}
  symptom: {signal: crash, message: is not a zero checkpoint}

- title: An elastic checkpoint at stage 1 or 2 cannot be loaded
  versions: {deepspeed: ">=0.14.4"}
  when: {scenario: resume, zero_stage: [1, 2], ds.zero_optimization.elastic_checkpoint: true}
  symptom: {signal: crash, message: _restore_step_from_elastic_checkpoint}

- title: On the CPU, a step raises once stage3_module_granularity_threshold has made a module a leaf
  versions: {deepspeed: ">=0.16.0"}
  when: {zero_stage: 3, ds.zero_optimization.stage3_module_granularity_threshold: ">100000"}
  symptom: {signal: crash, message: unknown parameter type}

- title: On the CPU, cpu_checkpointing empties the activations that it is to keep
  versions: {deepspeed: ">=0.14.4"}
  when: {checkpointing: deepspeed, ds.activation_checkpointing.cpu_checkpointing: true}
  symptom: {signal: crash, message: Dimension out of range}

- title: On the CPU, AutoEP's async_split_plan raises
  versions: {deepspeed: ">=0.20.0"}
  when: {parallel: autoep, ds.expert_parallel.async_split_plan: true}
  symptom: {signal: crash, message: _start_async_split_plan}

- title: Trainer counts one token too few in each row under prompt tuning and p-tuning
  versions: {transformers: ">=5.10.1"}
  when: {driver: trainer, adapter: [prompt_tuning, p_tuning]}
  symptom: {signal: loss, step: 1, shape: factor, also: [loss, grad_norm, gradients, update, optimizer]}

- title: LoHa reads the shape of a weight that zero.Init has already split
  versions: {peft: ">=0.6"}
  when: {adapter: loha, zero_stage: 3}
  symptom: {signal: crash, message: create_adapter_parameters}

- title: Under ZeRO-3, no engine can be built on a model with LN tuning
  versions: {peft: ">=0.11"}
  when: {adapter: ln_tuning, zero_stage: 3}
  symptom: {signal: crash, message: _create_fp16_partitions_with_defragmentation}

- title: Under ZeRO-3, trainable tokens ask for a CUDA device even on the CPU
  versions: {peft: ">=0.16"}
  when: {adapter: trainable_tokens, zero_stage: 3}
  symptom: {signal: crash, message: Torch not compiled with CUDA enabled}

- title: DPOTrainer's precompute_ref_log_probs looks for a file that only rank 0 has, if the dataset is in memory
  versions: {trl: ">=0.15"}
  when: {driver: dpo, trainer.precompute_ref_log_probs: true}
  symptom: {signal: crash, message: Failed to open local file}

- title: Without DeepSpeed, Trainer resumes a mixture of experts without its routers' and experts' trained weights
  versions: {transformers: ">=5.0.0"}
  when: {driver: trainer, scenario: resume, parallel: ddp}
  architectures: [Mixtral*, "*Moe*"]
  symptom: {signal: resume}
  link: https://github.com/huggingface/transformers/issues/48805

- title: A checkpoint writer with no data_parallel raises as the engine is built
  versions: {deepspeed: ">=0.17.1"}
  when: {ds.checkpoint.writer.type: python}
  symptom: {signal: crash, message: object has no attribute 'dp_rank'}

- title: What a checkpoint writer has saved cannot be loaded, since torch.load defaults to weights_only
  versions: {deepspeed: ">=0.17.1", torch: ">=2.6"}
  when: {scenario: resume, ds.checkpoint.writer.type: python}
  symptom: {signal: crash, message: Weights only load failed}
  link: https://github.com/deepspeedai/DeepSpeed/issues/8500

- title: On the CPU, a decoupled checkpoint writer cannot send the master weights to its process
  versions: {deepspeed: ">=0.17.1"}
  when: {zero_stage: [1, 2], ds.checkpoint.writer.decoupled: true}
  symptom: {signal: crash, message: refusing to serialize non-leaf tensor}

- title: A resume from NVMe offload loses the trained weights, and the optimizer's step count and rate
  versions: {deepspeed: ">=0.14.4"}
  when: {scenario: resume, offload: nvme}
  symptom: {signal: resume, message: the learning rate of parameter group, also: [resume]}

- title: With NVMe offload, Trainer saves DeepSpeed's checkpoint twice, and the second time raises
  versions: {deepspeed: ">=0.14.4"}
  when: {driver: trainer, scenario: resume, offload: nvme}
  symptom: {signal: crash, message: FileExistsError}
  link: https://github.com/deepspeedai/DeepSpeed/issues/7549

- title: Trainer's scheduler raises once DeepSpeed has dropped a parameter group that an adapter leaves empty
  versions: {transformers: "<5.1.0", torch: ">=2.10"}
  when: {driver: [trainer, sft, dpo], adapter: "!=none", parallel: zero}
  symptom: {signal: crash, message: zip() argument 2 is longer than argument 1}
  fixed_in: transformers 5.1.0
  link: https://github.com/huggingface/transformers/pull/43711
