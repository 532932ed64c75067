"""Rough times for tasks. They size jobs and the plan's node-hours, and never decide that something hangs."""

from __future__ import annotations

from dataclasses import dataclass

from runner.plan.cells import Plan
from runner.scheduler.task_requests import TaskRequest
from runner.store.attempt import Evidence

JOB_STEP_S = 20.0
_SPAWN_S = 20.0
_FORK_S = 1.0
_SHRINK_S = 3.0
_STEP_S = 0.05
_COMPILE_S = 400.0
_READ_S_A_BILLION_PARAMETERS = 20
_FLOPS_A_RANK = {"cpu": 2e10, "cuda": 5e13}
_OFFLOAD_SLOWS = 3
_COMMAND_S = 300.0


@dataclass(frozen=True)
class Durations:
    """Estimates the tasks of one run. Every estimate is multiplied by `caution`."""

    plan: Plan
    evidence: Evidence
    spawns: bool
    caution: float = 1.0

    def of(self, request: TaskRequest) -> float:
        """The seconds that a task is likely to take."""
        seconds = _SPAWN_S if self.spawns or request.cold else _FORK_S
        parameters = request.parameters(self.evidence)
        if request.kind == "command":  # of which nothing is known
            return self.caution * _COMMAND_S
        if request.kind == "ops":
            seconds += _COMPILE_S
        elif request.kind == "weights" and request.spec["shrink"]:
            seconds += _SHRINK_S
        elif request.kind == "weights":
            seconds += _COMPILE_S if request.spec["source"] else _SPAWN_S
        elif request.kind == "training":
            tokens = request.spec["global_batch"] * self.plan.seq_len
            step_s = 6 * parameters * tokens / (request.ranks[0] * _FLOPS_A_RANK[self.plan.device])
            zero = (request.spec["ds_config"] or {}).get("zero_optimization", {})
            step_s *= _OFFLOAD_SLOWS if any(key.startswith("offload_") for key in zero) else 1
            seconds += _READ_S_A_BILLION_PARAMETERS * parameters / 1e9 + request.spec["steps"] * (step_s + _STEP_S)
        return self.caution * seconds * len(request.ranks_per_node)
