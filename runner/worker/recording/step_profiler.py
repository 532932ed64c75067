"""Profiles the steps of a timed run: how often each function and operator is called, and how long it takes."""

from __future__ import annotations

import cProfile
import functools
import sys
from collections import Counter, defaultdict
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from ...protocol.task_specs import PHASED_STEPS
from ..context import Context
from ..state.reader import StateReader
from .interleaver import Interleaver
from .observer import TrainingObserver

_SLOWEST_LEFT_OUT = 0.1  # of each function's steps, which a burst of load may have hit


class StepProfiler(TrainingObserver):
    """The observer of a profiled run.

    Python's profiler follows the steps that a timed run would time, and torch's follows the last `PHASED_STEPS`.
    """

    def __init__(self, context: Context, steps: int, timed_steps: int) -> None:
        super().__init__(context)
        self._interleaver = Interleaver(context)
        self._steps = steps
        self._last_python_step = steps - PHASED_STEPS
        self._last_warm_up_step = max(1, self._last_python_step - timed_steps)
        self._python_profiles: list[cProfile.Profile] = []  # one for each step
        self._torch_profile: Any = None
        # On a GPU the backward pass would run in a thread of its own, which Python's profiler does not follow.
        torch.autograd.set_multithreading_enabled(False)

    def loaded(self, state: StateReader, world_size: int) -> None:
        self.state = state
        self._interleaver.join()

    def configured(self, engine: Any) -> None:
        """The run with probes records the config."""

    def step_begins(self) -> None:
        """A step's profile begins where the last step ends, as its time does."""

    def before_update(self) -> None:
        """The timed runs tell the phases apart."""

    def step_ends(self, step: int, loss: Any, reported_norm: Any | None, applied: bool = True) -> None:
        if self._python_profiles:
            self._python_profiles[-1].disable()
        self._context.recorder.stepped()
        if step <= self._last_python_step:
            self._interleaver.step_ends(step, ends_the_turn=step == self._last_python_step)
        if self._last_warm_up_step <= step < self._last_python_step:
            self._python_profiles.append(cProfile.Profile(builtins=False))
            self._python_profiles[-1].enable()
        elif step == self._last_python_step:
            self._context.recorder.write("profile", of="functions", entries=_functions(self._python_profiles))
            self._start_torch_profile()
        elif step == self._steps:
            self._torch_profile.stop()
            self._record_torch_profile()
            self._interleaver.leave()

    def loss(self, measure: str, step: int, value: float) -> None:
        """The run with probes records the other losses."""

    def finished(self) -> None:
        """All is recorded already, unless the job was too short."""
        self._interleaver.leave()

    def before_resume(self) -> None:
        """A profiled run is never resumed."""

    def _start_torch_profile(self) -> None:
        activities = [torch.profiler.ProfilerActivity.CPU]
        if self._context.placement.on_gpus:
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        self._torch_profile = torch.profiler.profile(activities=activities)
        self._torch_profile.start()

    def _record_torch_profile(self) -> None:
        entries: dict[str, dict[str, list[Any]]] = {"operators": {}, "kernels": {}}
        for event in self._torch_profile.key_averages():
            on_the_host = event.device_type == torch.autograd.DeviceType.CPU
            microseconds = event.self_cpu_time_total if on_the_host else _device_microseconds(event)
            entry = [event.count / PHASED_STEPS, microseconds / 1e6 / PHASED_STEPS, ""]
            entries["operators" if on_the_host else "kernels"][event.key] = entry
        for kind, by_name in entries.items():
            self._context.recorder.write("profile", of=kind, entries=by_name)


def _device_microseconds(event: Any) -> float:
    """torch 2.4 renamed the field."""
    return float(
        event.self_device_time_total if hasattr(event, "self_device_time_total") else event.self_cuda_time_total
    )


def _functions(profiles: list[cProfile.Profile]) -> dict[str, list[Any]]:
    """By name: calls a step, seconds a step outside the Python functions that it calls, and its main caller."""
    calls: Counter[str] = Counter()
    seconds: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(profiles))
    callers: dict[str, Counter[str]] = defaultdict(Counter)
    for index, profile in enumerate(profiles):
        for entry in profile.getstats():
            name = _name(entry.code)
            calls[name] += entry.callcount
            seconds[name][index] += entry.inlinetime
            for called in entry.calls or ():
                callers[_name(called.code)][name] += called.callcount
    kept = len(profiles) - int(_SLOWEST_LEFT_OUT * len(profiles))
    functions = {}
    for name, count in calls.items():
        caller = next((other for other, _ in callers[name].most_common() if other != name), "")
        functions[name] = [count / len(profiles), sum(sorted(seconds[name])[:kept]) / kept, caller]
    return functions


def _name(code: CodeType | str) -> str:
    """Such as `deepspeed/runtime/engine.py:step`. It has no line, since that would differ between releases."""
    return code if isinstance(code, str) else f"{_as_imported(code.co_filename)}:{code.co_name}"


@functools.cache
def _as_imported(file: str) -> str:
    """The path below the innermost folder of `sys.path` that holds it, which is the same in every stack."""
    folders = [Path(entry).absolute() for entry in sys.path]
    path = Path(file).absolute()
    relative = [str(path.relative_to(folder)) for folder in folders if path.is_relative_to(folder)]
    return min(relative, key=len, default=path.name)
