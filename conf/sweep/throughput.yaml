# Step time and memory at each ZeRO stage. The deep model's many small tensors show what a collective costs.
# On GPUs a tiny model would time only Python and kernel launches, so there the model and the batch are larger.
steps: 6
seq_len: ${by_device:32,512}
micro_batch: ${by_device:null,32}
timing: {enabled: true}
matrix:
  model: ${by_device:tiny-llama,llama-200m}
  zero_stage: [1, 2, 3]
  precision: ${by_device:unset,bf16}
include:
  - {model: tiny-deep, zero_stage: 3}
