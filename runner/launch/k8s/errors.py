"""How a cluster can fail a command."""

from __future__ import annotations

from runner.errors import UsageError


class ClusterError(UsageError):
    """It never says that a job has ended."""


class NoClusterError(ClusterError):
    """This machine has credentials for none."""


class UnavailableError(ClusterError):
    """It may pass."""


class RefusedError(ClusterError):
    def __init__(self, status: int, message: str) -> None:
        cure = " Grant what k8s/rbac.yaml lists." if status == 403 and " cannot " in message else ""
        super().__init__(f"Kubernetes refuses: {message.rstrip('.')}.{cure}")
        self.status = status
