# A GPU cluster with pyxis and enroot, and a registry. Each stack becomes an image of its own.
device: cuda
procs_per_node: 8
gpu_memory_gb: 80

slurm:
  partition: batch
  exclusive: true
  time_limit: 120
  max_jobs: 4                   # queued and running together
  sbatch:                       # any other option; null takes one of ours away
    mem: 0
    comment: release qualification

containers:
  runtime: pyxis                # the login node needs enroot, to import each image once
  builder: podman               # or docker
  base: nvidia/cuda:13.0.1-devel-ubuntu24.04
  repository: registry.example.org/my-team/stacks
  pass_env: [HF_TOKEN]          # from your shell into the container, by name only

env:
  NCCL_IB_TIMEOUT: 22
