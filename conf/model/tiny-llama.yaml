# 107,000 parameters over bytes, with separate input and output embeddings.
config:
  model_type: llama
  vocab_size: 256
  hidden_size: 64
  intermediate_size: 128
  num_hidden_layers: 2
  num_attention_heads: 4
  num_key_value_heads: 2
  max_position_embeddings: 2048
  tie_word_embeddings: false
