"""How a cluster can fail a command."""

from __future__ import annotations

from runner.errors import UsageError


class ClusterError(UsageError):
    """A request to the cluster failed. This never means that a job has ended."""


class NoClusterError(ClusterError):
    """This machine has no credentials for any cluster."""


class UnavailableError(ClusterError):
    """The cluster cannot be used now, but a retry may work."""


class RefusedError(ClusterError):
    """The API server rejected a request. `status` is the HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        advice = " Grant what k8s/rbac.yaml lists." if status == 403 and " cannot " in message else ""
        super().__init__(f"Kubernetes refuses: {message.rstrip('.')}.{advice}")
        self.status = status
