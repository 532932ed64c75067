# A GPU cluster with RDMA, whose buffers are locked memory. Check it:
#
#   python -m runner doctor --config-dir k8s launcher=k8s site=rdma
#
# IPC_LOCK lifts the limit on locked memory. Only the `privileged` Pod Security level allows it, and only root gets a
# capability that is added. If the nodes' container runtime has LimitMEMLOCK=infinity, leave out both `user` and the
# capability, and the pods stay `restricted`.
device: cuda
procs_per_node: 8

k8s:
  namespace: qualify
  resources: {rdma/rdma_shared_device_a: 1}   # for each pod, as your device plugin names it
  user: 0
  container_patch:
    securityContext:
      capabilities: {add: [IPC_LOCK]}
  pod_patch:
    metadata:
      annotations: {k8s.v1.cni.cncf.io/networks: rdma-net}   # where Multus attaches the RDMA network

containers:
  base: nvcr.io/nvidia/pytorch:25.06-py3

env:
  NCCL_IB_HCA: mlx5
  NCCL_SOCKET_IFNAME: eth0
