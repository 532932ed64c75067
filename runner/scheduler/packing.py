"""Packs tasks into few jobs. Pure."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from runner.scheduler.durations import JOB_STEP_S
from runner.scheduler.task_requests import TaskRequest

_Group = list[TaskRequest]  # the tasks of one job
_Estimate = Callable[[TaskRequest], float]  # in seconds

_WORTH_A_JOB = 15  # one-process tasks, against the imports that a job pays for
_MODELS_IN_A_JOB = 24  # to prepare, on this machine
_FILLED_TO = 0.5  # of the time limit, since the times are estimates


@dataclass(frozen=True)
class JobPlan:
    """The shape and the tasks of a job that is not written yet."""

    nodes: int
    procs_per_node: int
    job_steps: list[list[TaskRequest]]
    seconds: float  # an estimate
    timed: bool = False
    alternating: list[TaskRequest] = field(default_factory=list)  # where its steps run at once: the order of the tasks


def pack(requests: list[TaskRequest], seconds: _Estimate, limit_s: float | None = None) -> list[JobPlan]:
    """`limit_s` is the time limit of a queue's jobs, or None on this machine.

    A task's runs on all stacks share a job, so that they run on the same nodes, one after the other.
    """
    untimed = [request for request in requests if request.pair is None]
    timed = [request for request in requests if request.pair is not None]
    if limit_s is None:
        jobs = [_job(group, seconds) for group in _for_this_machine(untimed)]
        jobs += _timed_on_this_machine(timed, seconds)
    else:
        jobs = [_job(group, seconds) for group in _for_a_queue(untimed, seconds, limit_s)]
        jobs += _timed_in_a_queue([request for request in timed if not request.interleaved], seconds, limit_s)
        jobs += _interleaved_in_a_queue([request for request in timed if request.interleaved], seconds, limit_s)
    return sorted(jobs, key=lambda job: (job.nodes, job.procs_per_node))


def _shape(request: TaskRequest) -> tuple[int, int]:
    return request.nodes, max(request.ranks_per_node)


def _for_this_machine(requests: list[TaskRequest]) -> list[_Group]:
    """One job for each shape, and one for each stack's setup.

    A few one-process tasks join the largest one-node job. Many are spread over jobs that can run side by side.
    """
    single_count = sum(request.trains and _shape(request) == (1, 1) for request in requests)
    most_ranks = max((request.ranks_per_node[0] for request in requests), default=0)
    parallel_jobs = min(single_count // _WORTH_A_JOB, most_ranks)
    largest_on_one_node = max((_shape(request) for request in requests if request.nodes == 1), default=None)
    jobs_for_singles = itertools.cycle(range(parallel_jobs) if parallel_jobs > 1 else [largest_on_one_node])

    models = [request.model_folder for request in requests if request.kind == "weights"]
    setup_jobs = math.ceil(len(models) / _MODELS_IN_A_JOB)
    job_of_model = {folder: index % setup_jobs for index, folder in enumerate(models)}

    groups: dict[object, _Group] = defaultdict(list)
    for request in requests:
        if not request.trains:
            groups[request.stack, job_of_model.get(request.model_folder, 0)].append(request)
        elif _shape(request) == (1, 1):
            groups[next(jobs_for_singles)].append(request)
        else:
            groups[_shape(request)].append(request)
    return list(groups.values())


def _for_a_queue(requests: list[TaskRequest], seconds: _Estimate, limit_s: float) -> list[_Group]:
    """Only tasks of one shape share a job, so that none holds a device that it leaves idle."""
    by_shape: dict[object, dict[str, _Group]] = defaultdict(lambda: defaultdict(list))
    for request in requests:
        by_shape[_shape(request)][request.model_folder or request.task].append(request)  # batches need their weights
    groups: list[_Group] = []
    for by_task in by_shape.values():
        seconds_left = 0.0
        for inseparable in by_task.values():
            needed = sum(map(seconds, inseparable))
            if needed > seconds_left:
                groups.append([])
                seconds_left = _FILLED_TO * limit_s - JOB_STEP_S * len(inseparable)
            groups[-1] += inseparable
            seconds_left -= needed
    return groups


def _timed_on_this_machine(requests: list[TaskRequest], seconds: _Estimate) -> list[JobPlan]:
    requests = sorted(requests, key=_TimingOrder(requests).cell_by_cell)
    shapes = set(map(_shape, requests))
    return [_together([request for request in requests if _shape(request) == shape], seconds) for shape in shapes]


def _interleaved_in_a_queue(requests: list[TaskRequest], seconds: _Estimate, limit_s: float) -> list[JobPlan]:
    requests = sorted(requests, key=_TimingOrder(requests).cell_by_cell)
    return [_together(group, seconds) for group in _for_a_queue(requests, seconds, limit_s)]


def _together(in_order: _Group, seconds: _Estimate) -> JobPlan:
    """Each stack's parent process stays up. The runs of a pair are interleaved, or follow each other at once."""
    return replace(_job(in_order, seconds), timed=True, alternating=in_order)


def _timed_in_a_queue(requests: list[TaskRequest], seconds: _Estimate, limit_s: float) -> list[JobPlan]:
    """Only one stack is up at a time, and it takes all the cells before the next."""
    order = _TimingOrder(requests)

    def with_its_share_of_the_start(request: TaskRequest) -> float:
        return seconds(request) + JOB_STEP_S / len(order.cells)

    jobs = []
    for group in _for_a_queue(sorted(requests, key=order.stack_by_stack), with_its_share_of_the_start, limit_s):
        in_order = sorted(group, key=order.stack_by_stack)
        job_steps = [list(run) for _, run in itertools.groupby(in_order, lambda request: (request.stack, request.cold))]
        estimate = JOB_STEP_S * len(job_steps) + sum(map(seconds, group))
        jobs.append(JobPlan(*_shape(group[0]), job_steps, estimate, timed=True))
    return jobs


class _TimingOrder:
    """Sort keys under which the stacks go A B, B A, A B, so that a drift of the machine favours neither."""

    def __init__(self, requests: list[TaskRequest]) -> None:
        self._stacks = list(dict.fromkeys(request.stack for request in requests))
        names = dict.fromkeys(map(self._cell_name, requests))
        self.cells = {name: index for index, name in enumerate(names)}

    def cell_by_cell(self, request: TaskRequest) -> tuple[int, int, int]:
        return request.pair or 0, self.cells[self._cell_name(request)], self._side(request)

    def stack_by_stack(self, request: TaskRequest) -> tuple[int, int, int]:
        return request.pair or 0, self._side(request), self.cells[self._cell_name(request)]

    def _side(self, request: TaskRequest) -> int:
        index = self._stacks.index(request.stack)
        return index if (request.pair or 0) % 2 else -index

    @staticmethod
    def _cell_name(request: TaskRequest) -> str:
        return request.task.rpartition(".")[0]


def _job(requests: _Group, seconds: _Estimate) -> JobPlan:
    """It has a job step for each stack, and another for that stack's tasks that must be spawned."""
    job_steps: dict[object, _Group] = defaultdict(list)
    for request in requests:
        job_steps[request.stack, request.cold].append(request)
    nodes, procs_per_node = max(map(_shape, requests))
    estimate = JOB_STEP_S * len(job_steps) + sum(map(seconds, requests))
    return JobPlan(nodes, procs_per_node, list(job_steps.values()), estimate)
