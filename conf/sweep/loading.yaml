# Loading a checkpoint, and building from a config, at each stage that shards (transformers issue 36963).
steps: 4
matrix:
  zero_stage: [1, 2, 3]
  scenario: [train, init]
