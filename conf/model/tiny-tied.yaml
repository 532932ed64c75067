# The output layer shares the input embedding.
defaults:
  - tiny-llama
  - _self_
config:
  tie_word_embeddings: true
