# Efficiency by node count: strong, with one global batch, and weak, with a batch that grows with the nodes.
steps: 6
timing: {enabled: true}
matrix:
  zero_stage: [3]
  nodes: [1, 2]
  scaling: [strong, weak]
exclude:
  - {nodes: 1, scaling: weak}  # the same as the strong one
