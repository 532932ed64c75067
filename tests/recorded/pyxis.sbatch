#!/bin/bash

# Parameters
#SBATCH --chdir=/shared/run
#SBATCH --comment='release qualification'
#SBATCH --cpus-per-task=32
#SBATCH --dependency=afterany:ID_OF_JOB_1
#SBATCH --exclusive
#SBATCH --export=ALL
#SBATCH --gres=gpu:8
#SBATCH --job-name=qualify-b16e1fb8-3
#SBATCH --mem=0
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --output=/shared/run/jobs/3/%j_0_log.out
#SBATCH --partition=batch
#SBATCH --signal=USR2@0
#SBATCH --time=15

# command
export SUBMITIT_EXECUTOR=slurm
PYTHONPATH=CHECKOUT PYTHON -u -m submitit.core._submit /shared/run/jobs/3

# That command runs these job steps in order:
#   srun --nodes=2 --ntasks=2 --ntasks-per-node=1 --cpus-per-task=32 --kill-on-bad-exit=1 --export=SLURM_NODEID,CUDA_VISIBLE_DEVICES,NVIDIA_VISIBLE_DEVICES,HF_TOKEN,NVIDIA_DRIVER_CAPABILITIES,PATH,HOME,USER,XDG_RUNTIME_DIR,XDG_CONFIG_HOME,XDG_CACHE_HOME,XDG_DATA_HOME --label --chdir=/shared/run --container-image=IMAGE_OF_BASELINE --container-workdir=/shared/run --no-container-mount-home --no-container-entrypoint --container-mounts=/shared/run:/shared/run --container-env=SLURM_NODEID,CUDA_VISIBLE_DEVICES,NVIDIA_VISIBLE_DEVICES,HF_TOKEN env PYTHONNOUSERSITE=1 TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=0 USE_HUB_KERNELS=NO CUDA_LAUNCH_BLOCKING=0 NCCL_IB_TIMEOUT=22 PYTHONPATH=worker PYTHON_OF_BASELINE -s -m runner_worker.worker turn jobs/3/turn-1.json --node-from=SLURM_NODEID --host=FIRST_NODE --listen= --port=PORT --lifeline
#   srun --nodes=2 --ntasks=2 --ntasks-per-node=1 --cpus-per-task=32 --kill-on-bad-exit=1 --export=SLURM_NODEID,CUDA_VISIBLE_DEVICES,NVIDIA_VISIBLE_DEVICES,HF_TOKEN,WANDB_API_KEY,NVIDIA_DRIVER_CAPABILITIES,PATH,HOME,USER,XDG_RUNTIME_DIR,XDG_CONFIG_HOME,XDG_CACHE_HOME,XDG_DATA_HOME --label --chdir=/shared/run --container-image=IMAGE_OF_CANDIDATE --container-workdir=/shared/run --no-container-mount-home --no-container-entrypoint --container-mounts=/shared/run:/shared/run --container-env=SLURM_NODEID,CUDA_VISIBLE_DEVICES,NVIDIA_VISIBLE_DEVICES,HF_TOKEN,WANDB_API_KEY env PYTHONNOUSERSITE=1 TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=0 USE_HUB_KERNELS=NO CUDA_LAUNCH_BLOCKING=0 NCCL_IB_TIMEOUT=22 PYTHONPATH=worker PYTHON_OF_CANDIDATE -s -m runner_worker.worker turn jobs/3/turn-2.json --node-from=SLURM_NODEID --host=FIRST_NODE --listen= --port=PORT --lifeline
