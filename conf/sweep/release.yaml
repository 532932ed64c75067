# Every way of training that needs no compiler, as a covering array. docs/sweeps.md says what it covers.
steps: 6
matrix:
  model: [tiny-llama, tiny-tied, tiny-moe, tiny-odd, tiny-deep]
  zero_stage: [0, 1, 2, 3]
  offload: [none, optimizer, param, all]
  hpz: [1, 2]
  nodes: [1, 2]
  precision: [fp32, bf16]
  grad_accum: [1, 4]
  driver: [engine, engine_autograd, engine_manual, trainer, accelerate]
  scenario: [train, eval_first, resume, export, generate, init, two_models]
  resume_from: [step, epoch, universal]
  parallel: [zero, ddp, tp, autotp, fsdp2]
  adapter: [none, lora]
  attention: [sdpa, eager]
  optimizer: [adamw, sgd]
  checkpointing: [none, non_reentrant, reentrant]
  clipping: [active, inactive]
  schedule: [warmup, constant]
  rows: [even, padded, packed]
  router_loss: [default, true]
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
    - {axes: [router_loss, driver], where: {scenario: train, precision: fp32}}  # half precision hides its small term
  # Such a cell stops early or is skipped on many releases, or exercises little of its other axes. So it counts
  # only for combinations that cannot be had without it.
  apart:
    - {driver: engine_autograd}
    - {driver: trainer, scenario: eval_first}
    - {scenario: two_models, hpz: ">1"}
    - {scenario: init}
    - {parallel: "!=zero"}
    - {router_loss: true}
    - {adapter: qlora}
    - {attention: flash}
    - {quantize: "!=none"}
