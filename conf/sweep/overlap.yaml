# Communication beside computation, at each stage that has it. On GPUs this looks for races between streams.
steps: 6
matrix:
  zero_stage: [1, 2, 3]
  overlap_comm: [true, false]
  precision: [bf16]
  grad_accum: [1, 4]
