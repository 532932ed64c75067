"""Jobs as Slurm allocations. submitit's process stays on the batch host, and starts each job step with srun."""
