# Step time and memory at each ZeRO stage. The deep model's many small tensors show what a collective costs.
steps: 6
timing: {enabled: true}
matrix:
  model: [tiny-llama]
  zero_stage: [1, 2, 3]
include:
  - {model: tiny-deep, zero_stage: 3}
