"""What Kubernetes' helper pods run, and the parts of it that the controller shares. Only the standard library."""
