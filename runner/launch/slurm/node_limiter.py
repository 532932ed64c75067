"""Limits how many nodes a run uses at once. It uses job dependencies, which work with no controller running."""

from __future__ import annotations

from typing import NamedTuple

from runner.launch.jobs import Job


class _Node(NamedTuple):
    free_at_s: float  # an estimate, from the start of the run
    last_job: str  # empty until a job is placed on it


class NodeLimiter:
    """Plans jobs onto a fixed number of imaginary nodes, each of which runs one job after another.

    With `nodes=None` there is no limit.
    """

    def __init__(self, nodes: int | None) -> None:
        self._nodes = [_Node(0.0, "")] * (nodes or 0)

    def place(self, job: Job) -> list[str]:
        """Put a job on the nodes that are free first. Returns the names of all the jobs that it must wait for."""
        self._nodes.sort()
        taken = self._nodes[: job.nodes]
        starts_at_s = max((node.free_at_s for node in taken), default=0.0)
        self._nodes[: job.nodes] = [_Node(starts_at_s + job.seconds, job.name)] * len(taken)
        predecessors = [node.last_job for node in taken if node.last_job]
        return sorted({*job.after, *predecessors}, key=int)
