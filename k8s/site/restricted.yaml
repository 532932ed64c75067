# A GPU cluster that enforces the `restricted` Pod Security level. Copy it, change it, and check it:
#
#   python -m runner doctor --config-dir k8s launcher=k8s site=restricted
#
# docs/sites.md has every key.
device: cuda
procs_per_node: 8               # one rank for each GPU
gpu_memory_gb: 80               # lets `plan` warn of cells that cannot fit

k8s:
  namespace: qualify
  claim: qualify                # from k8s/volume.yaml
  keep_models: true             # copy a model's weights up once, not for each run
  helper_image: python:3.12-slim  # for the transfer pod, which need not pull the training image
  cpus_per_proc: 12
  memory_gb_per_proc: 100       # offload needs host memory, and /dev/shm counts too
  node_selector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  pull_secrets: [my-registry]
  secrets: {HF_TOKEN: hugging-face/token}   # SECRET/KEY
  queue: my-team                # a Kueue LocalQueue; leave it out without Kueue

containers:
  # Pins are installed on this machine, copied up, and laid over this image, which keeps its torch.
  base: nvcr.io/nvidia/pytorch:25.06-py3
