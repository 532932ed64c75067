# A GPU cluster with Apptainer, and no way to build images. Copy it, change it, and check it:
#
#   python -m runner doctor --config-dir slurm launcher=slurm site=apptainer
#
# docs/sites.md has every key.
device: cuda
procs_per_node: 8               # one rank for each GPU
gpu_memory_gb: 80               # lets `plan` warn of cells that cannot fit

slurm:
  partition: gpu
  account: my-project
  qos: normal
  constraint: h100
  cpus_per_proc: 12
  memory_gb_per_proc: 100       # offload needs host memory
  time_limit: 240               # minutes; cells are packed to fit
  max_nodes: 8                  # at once, over all the jobs of a run
  modules: [apptainer]          # load it in your own shell too: the login node converts the image

containers:
  runtime: apptainer            # or singularity
  # Pins go in a folder of the cache and are laid over this image, which keeps its torch.
  base: nvcr.io/nvidia/pytorch:25.06-py3
  mounts: [/scratch, "/datasets:/data:ro"]

env:
  NCCL_SOCKET_IFNAME: ib0
  NCCL_IB_HCA: mlx5
  NCCL_DEBUG: WARN
