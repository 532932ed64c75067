# About four nodes of eight GPUs at stage 3.
source: mistralai/Mistral-Small-24B-Base-2501
lr: 1.0e-5
bucket_size: 500000000
