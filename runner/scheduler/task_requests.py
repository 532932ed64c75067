"""The request for a task, and those of the tasks that every workload shares."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from runner.protocol.messages import TaskKind
from runner.store.attempt import STACK_CHECK, Evidence


@dataclass(frozen=True)
class TaskRequest:
    """A task that the run needs an attempt at, before it is packed into a job."""

    stack: str
    task: str  # its name, which for a cell is the cell's id
    kind: TaskKind
    spec: dict[str, Any]  # the fields of that kind's class in protocol/task_specs.py
    nodes: int = 1
    ranks_per_node: tuple[int, ...] = (1,)  # in each phase
    cold: bool = False  # its ranks must be spawned, not forked
    note: str = ""  # shown in the report
    ops: tuple[str, ...] = ()  # the folders that mark its compiled ops as built
    pair: int | None = None  # for a timed run, the number of its pair
    steps_a_turn: int = 0  # above 0, it takes its steps in turn with the other runs of its pair
    confirms: bool = False  # it repeats an attempt that went wrong
    silence_s: float | None = None  # how long it may be silent, in place of `timeouts.start`

    @property
    def ranks(self) -> list[int]:
        """Over all nodes, in each phase."""
        return [self.nodes * count for count in self.ranks_per_node]

    @property
    def interleaved(self) -> bool:
        """Whether it is a timed run that is up at the same time as the others of its pair."""
        return self.steps_a_turn > 0

    @property
    def trains(self) -> bool:
        """Whether it is a cell, a reference or a timed run, as opposed to setup."""
        return self.kind in ("training", "command")

    @property
    def model_folder(self) -> str:
        """For a task that makes weights or batches, the folder of the weights. Empty for any other."""
        key = {"weights": "folder", "batches": "weights"}.get(self.kind)
        return str(self.spec[key]) if key else ""

    def parameters(self, evidence: Evidence) -> int:
        """The size of its model, or 0 where it has none or that is not known yet."""
        return int(evidence.inputs.get(self.spec.get("weights", ""), {}).get("parameters", 0))


def stack_check(stack: str, lists_functions: bool = False, lists_config_keys: bool = False) -> TaskRequest:
    """Checks that a stack imports and finds its device, and records what it runs on."""
    spec = {"lists_functions": lists_functions, "lists_config_keys": lists_config_keys}
    return TaskRequest(stack, STACK_CHECK, "survey", spec)


def doctor(stack: str, nodes: int, procs_per_node: int) -> TaskRequest:
    """Checks a site with one all-reduce on that many ranks."""
    return TaskRequest(stack, "doctor", "doctor", {}, nodes, (procs_per_node,))


def op(stack: str, builder: str) -> TaskRequest:
    """Compiles one of DeepSpeed's ops, by the name of its builder."""
    return TaskRequest(stack, f"op.{builder}", "ops", {"builder": builder, "folder": f"inputs/op.{stack}.{builder}"})
