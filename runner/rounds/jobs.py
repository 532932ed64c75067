"""Packs orders into jobs and turns, and writes the files that the worker starts from."""

from __future__ import annotations

import json
import uuid
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from runner.launch.interface import Job, Start
from runner.plan.settings import Timeouts
from runner.rounds.orders import Order
from runner.stacks.prepare import Ready
from runner.store.attempt import Evidence
from runner.store.folder import RunFolder, Ticket
from runner.store.manifest import Manifest
from runner.worker.protocol import Task, Turn

WORKER_FOLDER = Path("worker")
_LOAD_S_A_BILLION_PARAMETERS = 60
_SLOW_AND_SILENT_S = 3600  # compiling an op, or reading a large checkpoint through
_WORTH_A_JOB = 15  # references, against the imports that a job pays


@dataclass(frozen=True)
class Packed:
    nodes: int
    procs_per_node: int
    turns: list[list[Order]]


def pack(orders: list[Order]) -> list[Packed]:
    """One job for each node count, so that a cell's baseline and candidate run on the same nodes, in turn.

    A few references go along in the one-node job. Many get jobs of one process each, which can run side by side.
    """
    alone = [order for order in orders if order.kind == "training" and order.nodes * order.ranks_per_node[0] == 1]
    lanes = min(len(alone) // _WORTH_A_JOB, max(order.ranks_per_node[0] for order in orders))
    lane_of = {id(order): number % lanes for number, order in enumerate(alone)} if lanes > 1 else {}

    jobs: dict[object, dict[object, list[Order]]] = defaultdict(lambda: defaultdict(list))
    for order in orders:
        job = (order.nodes, lane_of.get(id(order))) if order.kind == "training" else order.stack
        jobs[job][order.stack, order.cold].append(order)
    packed = []
    for turns in jobs.values():
        members = [order for turn in turns.values() for order in turn]
        procs = max(max(order.ranks_per_node) for order in members)
        packed.append(Packed(members[0].nodes, procs, list(turns.values())))
    return sorted(packed, key=lambda job: (job.nodes, job.procs_per_node))


@dataclass(frozen=True)
class Dispatcher:
    run: RunFolder
    manifest: Manifest
    stacks: Mapping[str, Ready]
    timeouts: Timeouts
    site_env: Mapping[str, str]

    def write(self, packed: Packed, evidence: Evidence) -> tuple[Job, list[Path]]:
        """The job, and the folders of its attempts."""
        folder, starts, attempts = self.run.new_job(), [], []
        for number, orders in enumerate(packed.turns, start=1):
            ready = self.stacks[orders[0].stack]
            cold = orders[0].cold or self.manifest.isolation == "spawn"
            tasks = [self._task(order, cold, evidence) for order in orders]
            attempts += [self.run.path / task.folder for task in tasks]
            pinned = {name: ready.stack.versions[name] for name in ready.stack.pinned}
            turn = Turn(tasks, packed.nodes, self.manifest.plan.device, "spawn" if cold else "fork", pinned)
            turn_file = folder / f"turn-{number}.json"
            self.run.write(turn_file, json.dumps(asdict(turn), indent=1))
            starts.append(Start(turn_file, ready.environment.python, {**self.site_env, **ready.environment.variables}))
        device = self.manifest.plan.device
        job = Job(folder.name, self.run.path, WORKER_FOLDER, packed.nodes, packed.procs_per_node, device, starts)
        return job, attempts

    def _task(self, order: Order, cold: bool, evidence: Evidence) -> Task:
        ticket = Ticket(
            uuid.uuid4().hex, [order.nodes * one for one in order.ranks_per_node], cold, order.note, order.spec
        )
        parameters = evidence.inputs.get(order.spec.get("weights", ""), {}).get("parameters", 0)
        slow = order.kind == "ops" or order.spec.get("source")
        allowance = _SLOW_AND_SILENT_S if slow else _LOAD_S_A_BILLION_PARAMETERS * parameters / 1e9
        return Task(
            kind=order.kind,
            spec=order.spec,
            folder=self.run.new_attempt(order.stack, order.task, ticket).as_posix(),
            token=ticket.token,
            ranks_per_node=list(order.ranks_per_node),
            start_limit_s=self.timeouts.start + allowance,
            step_limit_s=self.timeouts.step,
        )
