# Every ZeRO stage, in both common precisions, with and without accumulation.
matrix:
  model: [tiny-llama]
  zero_stage: [0, 1, 2, 3]
  precision: [fp32, bf16]
  grad_accum: [1, 4]
