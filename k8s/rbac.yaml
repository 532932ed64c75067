# All that the runner needs. Apply it in the runs' namespace:
#
#   kubectl apply --namespace qualify --filename k8s/rbac.yaml
#
# The service account is for a detached run's job releaser, and for nightly.yaml. Add your users to both bindings.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: qualify
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: qualify
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, patch, delete] # patch lets a waiting Job start
  - apiGroups: [""]
    resources: [services]
    verbs: [create, get, list, delete]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create] # one for a job that is given a token; it goes with the job's Service
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, delete] # delete is for a pod on a lost node
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get] # reads an image's list of packages
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get] # copies files to and from the claim
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: qualify
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: qualify}
subjects:
  - {kind: ServiceAccount, name: qualify}
---
# The rest is optional. It lets the runner count GPUs, and refuse a cell that fits no node before anything is built.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: qualify-nodes
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: qualify-nodes
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: qualify-nodes}
subjects:
  - {kind: ServiceAccount, name: qualify, namespace: qualify} # change the namespace if yours is another
