# A mixture of four experts, two to a token.
defaults:
  - tiny-llama
  - _self_
config:
  model_type: mixtral
  intermediate_size: 32
  num_local_experts: 4
  num_experts_per_tok: 2
  rope_theta: 10000.0
  sliding_window: null
