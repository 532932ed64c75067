# Optimizer state and parameters in host memory, at each stage that can move them.
matrix:
  model: [tiny-llama]
  zero_stage: [1, 2, 3]
  offload: [optimizer, param, all]
  precision: [fp32, bf16]
  grad_accum: [1, 4]
exclude:
  - {zero_stage: "<3", offload: [param, all]}
