"""Packs orders into few jobs. Pure."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from runner.scheduler.durations import JOB_STEP_S
from runner.scheduler.task_requests import TaskRequest

_WORTH_A_JOB = 15  # references, against the imports that a job pays
_FILLED_TO = 0.5  # of the time limit, since the times are estimates


@dataclass(frozen=True)
class JobPlan:
    nodes: int
    procs_per_node: int
    job_steps: list[list[TaskRequest]]
    seconds: float
    timed: bool = False
    alternating: list[TaskRequest] = field(
        default_factory=list
    )  # where its turns are up at once: the order of their tasks


def pack(
    orders: list[TaskRequest], seconds: Callable[[TaskRequest], float], limit_s: float | None = None
) -> list[JobPlan]:
    """A task's runs on all stacks share a job, so that they run on the same nodes, in turn."""
    timed, rest = [order for order in orders if order.pair], [order for order in orders if not order.pair]
    groups = [] if not rest else _for_one_machine(rest) if limit_s is None else _for_a_queue(rest, seconds, limit_s)
    jobs = [*(_job(group, seconds) for group in groups), *_for_the_clock(timed, seconds, limit_s)]
    return sorted(jobs, key=lambda job: (job.nodes, job.procs_per_node))


def _shape(order: TaskRequest) -> tuple[int, int]:
    return order.nodes, max(order.ranks_per_node)


def _for_one_machine(orders: list[TaskRequest]) -> list[list[TaskRequest]]:
    """A few references go along in a one-node job. Many get jobs of one process each, which can run side by side."""
    alone = [order for order in orders if order.kind in ("training", "command") and _shape(order) == (1, 1)]
    lanes = min(len(alone) // _WORTH_A_JOB, max(order.ranks_per_node[0] for order in orders))
    host = max((_shape(order) for order in orders if order.nodes == 1), default=None)
    elsewhere = {id(order): number % lanes if lanes > 1 else host for number, order in enumerate(alone)}
    groups: dict[object, list[TaskRequest]] = defaultdict(list)
    for order in orders:
        groups[
            elsewhere.get(id(order), _shape(order)) if order.kind in ("training", "command") else order.stack
        ].append(order)
    return list(groups.values())


def _for_a_queue(
    orders: list[TaskRequest], seconds: Callable[[TaskRequest], float], limit_s: float
) -> list[list[TaskRequest]]:
    """No job holds a device that its tasks leave idle."""
    shapes: dict[object, dict[str, list[TaskRequest]]] = defaultdict(lambda: defaultdict(list))
    for order in orders:  # batches need their weights, so all the inputs stay together
        shapes[_shape(order)]["" if order.kind in ("weights", "batches") else order.task].append(order)
    groups: list[list[TaskRequest]] = []
    for tasks in shapes.values():
        room = 0.0
        for runs in tasks.values():
            needed = sum(map(seconds, runs))
            if needed > room:
                groups.append([])
                room = _FILLED_TO * limit_s - JOB_STEP_S * len(runs)
            groups[-1] += runs
            room -= needed
    return groups


def _for_the_clock(
    orders: list[TaskRequest], seconds: Callable[[TaskRequest], float], limit_s: float | None
) -> list[JobPlan]:
    """The stacks go A B, B A, A B, so that a drift of the machine favours neither.

    On one machine each stack's parent stays up, and a pair's runs follow each other at once. In a queue's job only
    one stack is up at a time, and it takes all the cells before the next.
    """
    stacks = list(dict.fromkeys(order.stack for order in orders))
    cells = {task: at for at, task in enumerate(dict.fromkeys(order.task.rpartition(".")[0] for order in orders))}

    def place(order: TaskRequest) -> tuple[int, int, int]:
        side, cell = stacks.index(order.stack) * (1 if order.pair % 2 else -1), cells[order.task.rpartition(".")[0]]
        return (order.pair, cell, side) if limit_s is None else (order.pair, side, cell)

    orders = sorted(orders, key=place)
    if limit_s is None:
        shapes = [[order for order in orders if _shape(order) == shape] for shape in set(map(_shape, orders))]
        return [replace(_job(group, seconds), timed=True, alternating=group) for group in shapes]
    jobs = []
    for group in _for_a_queue(orders, lambda order: seconds(order) + JOB_STEP_S / len(cells), limit_s):
        job_steps = [
            list(run) for _, run in itertools.groupby(sorted(group, key=place), lambda one: (one.stack, one.cold))
        ]
        jobs.append(
            JobPlan(*_shape(group[0]), job_steps, JOB_STEP_S * len(job_steps) + sum(map(seconds, group)), timed=True)
        )
    return jobs


def _job(orders: list[TaskRequest], seconds: Callable[[TaskRequest], float]) -> JobPlan:
    job_steps: dict[object, list[TaskRequest]] = defaultdict(list)
    for order in orders:
        job_steps[order.stack, order.cold].append(order)
    nodes, procs = max(map(_shape, orders))
    return JobPlan(nodes, procs, list(job_steps.values()), JOB_STEP_S * len(job_steps) + sum(map(seconds, orders)))
