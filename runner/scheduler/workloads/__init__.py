"""What a run's cells execute: our own training loops, or the user's command. `base.Workload` is the interface."""

from __future__ import annotations

from runner.plan.cells import Plan
from runner.scheduler.workloads.base import Workload
from runner.scheduler.workloads.built_in import BuiltInTraining
from runner.scheduler.workloads.user_command import UserCommand


def of(plan: Plan) -> Workload:
    """The workload of that plan. This is the one place at which the scheduler tells them apart."""
    return UserCommand(plan, plan.command) if plan.command else BuiltInTraining(plan)
