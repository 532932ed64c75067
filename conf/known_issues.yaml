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
