# Faults in released libraries. An entry explains a finding and names the release that ends it; it never stops the
# finding from blocking. A waivers file has the same form: see docs/waivers.md.
# Each range runs from the oldest release in which the fault was seen to the one that fixes it.

- title: hpZ computes with a stale second shard of weights loaded under zero.Init
  versions: {deepspeed: ">=0.16.4,<0.18.3"}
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

- title: Stage 0 in bf16 takes an optimizer step on zero gradients at start-up
  versions: {deepspeed: ">=0.18.6"}
  when: {zero_stage: 0, precision: bf16}
  symptom: {signal: optimizer, step: 1, message: count of steps, also: [loss, grad_norm, update, optimizer, weights]}
