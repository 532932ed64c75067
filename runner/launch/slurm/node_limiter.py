"""Holds a run to a number of nodes at once. It uses dependencies, which work with no controller alive."""

from __future__ import annotations

from runner.launch.jobs import Job


class NodeLimiter:
    """Each lane is one node's worth of jobs, one after another."""

    def __init__(self, nodes: int | None) -> None:
        self._node_limiter: list[tuple[float, str]] = [(0.0, "")] * (
            nodes or 0
        )  # when each is free, and after which job

    def place(self, job: Job) -> list[str]:
        """The names of all the jobs that it must wait for."""
        self._node_limiter.sort()
        taken = self._node_limiter[: job.nodes]
        free_at = max((time for time, _ in taken), default=0.0) + job.seconds
        self._node_limiter[: job.nodes] = [(free_at, job.name)] * len(taken)
        return sorted({*job.after, *(name for _, name in taken if name)}, key=int)
