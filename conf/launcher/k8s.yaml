# Indexed Jobs, through your kubeconfig. The namespace and the like belong in a site file: see k8s/site/.
name: k8s
