# Training and generating with the model split over a node's ranks (transformers pull request 39840).
steps: 4
matrix:
  parallel: [tp, autotp]
  zero_stage: [0]
  scenario: [train, generate]
