# Sizes that few rank counts divide, so that shards need padding; and biases, which the others lack.
defaults:
  - tiny-llama
  - _self_
config:
  vocab_size: 259
  hidden_size: 45
  intermediate_size: 101
  num_attention_heads: 3
  num_key_value_heads: 1
  head_dim: 14
  mlp_bias: true
