# ZeRO-3 with and without its secondary weight shard (hpZ), on one node and on two.
matrix:
  model: [tiny-llama]
  zero_stage: [3]
  hpz: [1, 2]
  nodes: [1, 2]
  grad_accum: [1]
