"""One attempt at a task, with its ranks' records merged."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.protocol.messages import Status
from runner.protocol.module_points import ModulePoint
from runner.store.folder import weights_folder

Array = NDArray[np.float64]
TracedStep = list[dict[ModulePoint, Array]]  # by rank, its points in the order in which they were computed
SCALAR = ("",)
STACK_CHECK = "survey"  # the name of that task


@dataclass(frozen=True, eq=False)
class Trace:
    """One measure over steps. A step that was not recorded is absent; NaN is always a value that was measured."""

    steps: tuple[int, ...]
    tensors: tuple[str, ...]  # SCALAR for a single number
    values: Array  # by step, tensor and number: the value or norm, then any projections

    @property
    def sizes(self) -> Array:
        """The values or norms, by step and tensor."""
        return self.values[:, :, 0]

    @property
    def step_array(self) -> NDArray[np.int64]:
        """`steps`, for numpy. An unbroken run of them is made anew, since keeping it would double a trace's memory."""
        steps = self.steps
        if steps and steps[-1] - steps[0] + 1 == len(steps):
            return np.arange(steps[0], steps[-1] + 1, dtype=np.int64)
        return self._spaced_steps

    @functools.cached_property
    def _spaced_steps(self) -> NDArray[np.int64]:
        return np.fromiter(self.steps, np.int64, len(self.steps))

    def select(self, steps: Sequence[int], tensors: Sequence[str]) -> Trace:
        """Cut to those steps and tensors, which it must have."""
        if are_equal(steps, self.steps) and are_equal(tensors, self.tensors):
            return self
        rows = np.searchsorted(self.steps, steps).astype(int)
        position = {name: index for index, name in enumerate(self.tensors)}
        return Trace(tuple(steps), tuple(tensors), self.values[rows][:, [position[name] for name in tensors]])

    def shared_with(self, other: Trace) -> tuple[tuple[int, ...], tuple[str, ...]]:
        """The steps and the tensors that both have."""
        if are_equal(self.steps, other.steps) and are_equal(self.tensors, other.tensors):
            return self.steps, self.tensors
        names = set(other.tensors)
        return tuple(sorted({*self.steps} & {*other.steps})), tuple(name for name in self.tensors if name in names)


def are_equal(first: Sequence[object], second: Sequence[object]) -> bool:
    """For steps or tensors. Most traces share one tuple of steps, which then needs no comparing."""
    return first is second or tuple(first) == tuple(second)


@dataclass(frozen=True)
class Check:
    """Something that must hold whatever the data, and the names for which it did not."""

    step: int
    broken: tuple[str, ...]


class ProfileEntry(NamedTuple):
    """A function, an operator or a kernel in one step, as a mean over the ranks."""

    calls: float = 0.0
    seconds: float = 0.0  # without those of its kind that it calls
    caller: str = ""  # of a function, the one that calls it most often


@dataclass(frozen=True)
class Attempt:
    """One attempt at a task on one stack: how it ended, and all that its ranks recorded."""

    stack: str
    task: str
    number: int
    status: Status
    summary: str = ""
    rank: int | None = None
    traceback: str = ""
    seconds: float = 0.0
    cold: bool = False  # its ranks were spawned, not forked
    note: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    traces: dict[str, Trace] = field(default_factory=dict)
    checks: dict[str, Check] = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)  # of rank 0's final weights
    failed_probes: dict[str, str] = field(default_factory=dict)
    job: str = ""  # its folder
    rank_facts: tuple[dict[str, Any], ...] = ()  # by rank: its machine, hardware, transport and libraries
    reached: tuple[str, ...] = ()  # the libraries' functions that any rank called, each as FILE:FIRST_LINE
    modules: dict[int, TracedStep] = field(default_factory=dict)  # by step, in a traced run
    resumed_modules: dict[int, TracedStep] = field(default_factory=dict)
    reused_from: str = ""  # when the run that made it began, if that was another
    confirms: bool = False  # it repeats an attempt that went wrong
    interleaved: bool = False  # it is a timed run that was to take its steps in turn with other stacks'
    profile: dict[str, dict[str, ProfileEntry]] = field(default_factory=dict)  # by kind and name, in a profiled run
    had_failed: bool = False  # its records are damaged, except for its result, which is a crash or a hang
    probed: Attempt | None = None  # what the probes saw inside a user's command. The traces here are then of its log

    @property
    def measured(self) -> Attempt:
        """The part of it that holds what the probes recorded, if they did."""
        return self.probed or self

    @property
    def folder(self) -> str:
        """Its path within the run folder."""
        return f"attempts/{self.stack}/{self.task}/{self.number}"

    @property
    def has_ended(self) -> bool:
        """Whether it ran to its own end, good or bad. After the stack check, `unusable` speaks only of one node."""
        return self.status not in ("lost", "unusable")

    def columns(self, measure: str) -> tuple[NDArray[np.int64], Array]:
        """The steps and the values of a measure of single numbers. Both are empty if it was not recorded."""
        trace = self.traces.get(measure)
        return (trace.step_array, trace.sizes[:, 0]) if trace else (np.zeros(0, np.int64), np.zeros(0))

    def series(self, measure: str) -> dict[int, float]:
        """A measure of single numbers, by step. Empty if it was not recorded."""
        trace = self.traces.get(measure)
        return dict(zip(trace.steps, trace.sizes[:, 0].tolist(), strict=True)) if trace else {}


@dataclass(frozen=True)
class Evidence:
    """All that a run has stored so far."""

    attempts: dict[tuple[str, str], list[Attempt]]  # by stack and task
    inputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    damaged_inputs: frozenset[str] = frozenset()  # their facts still serve the judge, but no task can read them

    def of(self, stack: str, task: str) -> list[Attempt]:
        """The attempts at one task on one stack, in order."""
        return self.attempts.get((stack, task), [])

    def stack_facts(self, stack: str) -> dict[str, Any]:
        """What the stack check recorded of that stack and its machine. Empty if it has not passed."""
        return next((attempt.facts for attempt in self.of(stack, STACK_CHECK) if attempt.status == "ok"), {})

    def model_facts(self, model: str, task: str) -> dict[str, Any]:
        """What was found out about a model when its weights were prepared for that task. Empty until then."""
        return self.inputs.get(weights_folder(model, task), {})

    def changes(self, stack: str) -> list[str]:
        """What the worker changed in that stack's libraries."""
        own = (attempt for (name, _), attempts in self.attempts.items() if name == stack for attempt in attempts)
        return list(dict.fromkeys(change for attempt in own for change in attempt.facts.get("changes", [])))

    def first_ended(self, stack: str, task: str) -> Attempt | None:
        """The first attempt that ran to its own end, good or bad. One that met an unusable node comes last."""
        ended = [attempt for attempt in self.of(stack, task) if attempt.status != "lost"]
        return min(ended, key=lambda attempt: attempt.status == "unusable", default=None)
