# A cluster without containers. Each stack is a virtual environment in the cache, which the nodes must see:
#
#   export QUALIFY_CACHE=/shared/$USER/qualify
#
# The device and the GPUs of a node are left for sinfo to tell.
nvme_path: /local/scratch       # for offload=nvme

slurm:
  partition: gpu
  gpu_type: a100
  setup: [source /etc/profile.d/modules.sh]   # lines of shell, before the modules
  modules: [gcc/12, cuda/13.0]                # DeepSpeed compiles its ops with these
