# The shape in which hpZ's stale shard was reported (DeepSpeed issue 7164): 24B parameters on 4 x 8 GPUs.
procs_per_node: 8
seq_len: 2048
global_batch: 32
matrix:
  model: [mistral-24b]
  zero_stage: [3]
  hpz: [1, node]
  nodes: [4]
  precision: [bf16]
  scenario: [eval_first]
  checkpointing: [non_reentrant]
