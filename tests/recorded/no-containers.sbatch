#!/bin/bash

# Parameters
#SBATCH --chdir=/shared/run
#SBATCH --cpus-per-task=16
#SBATCH --dependency=afterany:ID_OF_JOB_1
#SBATCH --export=ALL
#SBATCH --gres=gpu:a100:4
#SBATCH --job-name=qualify-b16e1fb8-3
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --output=/shared/run/jobs/3/%j_0_log.out
#SBATCH --partition=gpu
#SBATCH --signal=USR2@0
#SBATCH --time=15

# setup
source /etc/profile.d/modules.sh
module load gcc/12 || exit
module load cuda/13.0 || exit

# command
export SUBMITIT_EXECUTOR=slurm
PYTHONPATH=CHECKOUT PYTHON -u -m submitit.core._submit /shared/run/jobs/3

# That command runs these job steps in order:
#   srun --nodes=2 --ntasks=2 --ntasks-per-node=1 --cpus-per-task=16 --kill-on-bad-exit=1 --export=ALL --label --chdir=/shared/run env PYTHONNOUSERSITE=1 TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=0 USE_HUB_KERNELS=NO CUDA_LAUNCH_BLOCKING=0 PYTHONPATH=worker PYTHON_OF_BASELINE -s -m runner_worker.worker turn jobs/3/turn-1.json --node-from=SLURM_NODEID --host=FIRST_NODE --listen= --port=PORT --lifeline
#   srun --nodes=2 --ntasks=2 --ntasks-per-node=1 --cpus-per-task=16 --kill-on-bad-exit=1 --export=ALL --label --chdir=/shared/run env PYTHONNOUSERSITE=1 TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=0 USE_HUB_KERNELS=NO CUDA_LAUNCH_BLOCKING=0 PYTHONPATH=worker PYTHON_OF_CANDIDATE -s -m runner_worker.worker turn jobs/3/turn-2.json --node-from=SLURM_NODEID --host=FIRST_NODE --listen= --port=PORT --lifeline
