# Six narrow layers: many small tensors to a bucket.
defaults:
  - tiny-llama
  - _self_
config:
  hidden_size: 32
  intermediate_size: 64
  num_hidden_layers: 6
