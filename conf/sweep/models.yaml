# The architectures that people fine-tune most, each shrunk and trained for its usual task. docs/models.md has more.
steps: 4
global_batch: 8
matrix:
  model:
    # Decoders
    - tiny:llama
    - tiny:mistral
    - tiny:qwen2
    - tiny:qwen3
    - tiny:gemma
    - tiny:gemma2
    - tiny:gemma3_text
    - tiny:phi
    - tiny:phi3
    - tiny:gpt2
    - tiny:gpt_neox
    - tiny:opt
    - tiny:bloom
    - tiny:falcon
    - tiny:starcoder2
    - tiny:olmo2
    - tiny:granite
    - tiny:cohere
    - tiny:glm4
    # Mixtures of experts
    - tiny:mixtral
    - tiny:qwen2_moe
    - tiny:qwen3_moe
    - tiny:deepseek_v3
    - tiny:gpt_oss
    # State-space models and hybrids
    - tiny:mamba
    - tiny:jamba
    - tiny:qwen3_next
    # Encoders
    - tiny:bert
    - tiny:roberta
    - tiny:xlm-roberta
    - tiny:distilbert
    - tiny:deberta-v2
    - tiny:modernbert
    # Encoder-decoders
    - tiny:t5
    - tiny:bart
    # Images and sound
    - tiny:llava
    - tiny:qwen2_5_vl
    - tiny:qwen3_vl
    - tiny:gemma3
    - tiny:whisper
    - tiny:wav2vec2
  grad_accum: [2]
paired:
  - zero_stage: [2, 3, 3, 0]
    driver: [accelerate, engine, trainer, engine]
    parallel: [zero, zero, zero, fsdp2]
