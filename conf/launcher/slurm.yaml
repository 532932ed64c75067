# Batch jobs, through submitit. The partition and the like belong in a site file: see slurm/site/.
name: slurm
