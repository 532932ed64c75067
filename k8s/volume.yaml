# The claim that carries a run's inputs in and its records out. Pods on several nodes write to it at once, so it needs
# a shared file system: NFS, CephFS, Lustre, EFS, Filestore or the like.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: qualify
spec:
  accessModes: [ReadWriteMany]
  storageClassName: shared # yours: see `kubectl get storageclass`
  resources:
    requests:
      storage: 100Gi # a model's weights, and about 16 bytes a parameter for each job that saves a checkpoint
