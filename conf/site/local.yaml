# A site says what a machine or a cluster offers.
device: auto          # cuda where this machine has GPUs, else cpu
procs_per_node: null  # 2 on the CPU; on GPUs, as many as the largest cell leaves for each node
nvme_path: null       # for offload=nvme; by default a folder inside the run
env: {}               # variables for every rank, such as NCCL settings
