# The release sweep, with DeepSpeed's compiled optimizers, NVMe offload, and what needs further packages.
defaults:
  - release
  - _self_
matrix:
  offload: [none, optimizer, param, all, nvme]
  optimizer: [adamw, sgd, deepspeed]
on_gpus:
  adapter: [qlora]
  attention: [flash]
  quantize: [weights, gradients]
