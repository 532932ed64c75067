# Four layers as wide as those of a model of a billion parameters, so that each kernel keeps a GPU busy.
defaults:
  - tiny-llama
  - _self_
config:
  hidden_size: 2048
  intermediate_size: 5632
  num_hidden_layers: 4
  num_attention_heads: 16
  num_key_value_heads: 16
lr: 2.0e-5
bucket_size: 50000000
