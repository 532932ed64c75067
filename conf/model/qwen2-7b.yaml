# About one node of eight GPUs at stage 3.
source: Qwen/Qwen2.5-7B
lr: 1.0e-5
bucket_size: 200000000
