# The defaults of every run. docs/reference.md explains each key.
defaults:
  - _self_
  - stack: default
  - launcher: local
  - site: local

matrix: {}
paired: []
exclude: []
include: []
optional: {}
from_schema: false
on_gpus: {}
cover: null
only: []
cells: []
ds_config: []
command: null

baseline: {}
candidate: {}
allow_same: false
also_test: []

steps: 12
seq_len: 32
global_batch: null
micro_batch: null
seed: 0
data: null
trust_remote_code: false
recipe:
  lr: null
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-8
  weight_decay: 0.1
  max_grad_norm: 1.0
  warmup_steps: 2

device: null
procs_per_node: null
ranks_per_gpu: null
isolation: null
timeouts:
  start: 120
  step: 30
tries: 3
confirm: true
diagnose: true

timing:
  enabled: null
  spot_checks: []
  interleave: true
  steps: 20
  warm_up: 3
  repeats: null
  message_bytes: []

reference: auto
control: {}
bands: {}
waivers: null

out: null
cache: true
