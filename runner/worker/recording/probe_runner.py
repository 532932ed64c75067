"""Records each step's loss and time, and calls the hooks of every probe in worker/probes/."""

from __future__ import annotations

import contextlib
import pkgutil
import traceback
from collections.abc import Callable
from dataclasses import asdict
from importlib import import_module
from typing import Any

import torch

from .. import probes
from ..context import Context
from ..probes import collectives
from ..probes.base import Probe, ProbeConfig, record_values
from ..reach import call_recorder
from ..runtime.root_cause import PEER_WENT_AWAY
from ..state.reader import StateReader
from . import effective_config
from .observer import TrainingObserver


def _find_probes() -> list[type[Probe]]:
    for module in pkgutil.iter_modules(probes.__path__):
        import_module(f"{probes.__name__}.{module.name}")
    return sorted(Probe.__subclasses__(), key=lambda probe: (probe.order, probe.name))


_PROBES = _find_probes()  # on import, so that a parent that forks does it once


class ProbeRunner(TrainingObserver):
    """The observer of every run that is judged on its results."""

    def __init__(self, context: Context, config: ProbeConfig) -> None:
        super().__init__(context)
        self._config = config
        self._steps_done = 0
        self._probes = [probe(context, config) for probe in _PROBES if config.enabled or probe.always_runs]
        self._step_began = 0.0
        declared = {name: asdict(measure) for probe in self._probes for name, measure in probe.measures.items()}
        if declared:
            context.recorder.write("facts", measures=declared)

    def loaded(self, state: StateReader, world_size: int) -> None:
        self.replaced(state)
        if self._context.phase == 1:
            self._monitor.record_start_up()
            record_values(self._context, 1, {"same": {"world_size": world_size}})
        self._call(lambda probe: probe.on_loaded())

    def replaced(self, state: StateReader) -> None:
        self.state = state
        for probe in self._probes:
            probe.state = state

    def configured(self, engine: Any) -> None:
        if self._config.enabled and self._context.rank == 0 and self._context.phase == 1:
            with contextlib.suppress(Exception):  # only for the report, and a probe must not fail on one rank alone
                self._context.recorder.write("facts", effective_config=effective_config.as_json(engine))

    def step_begins(self) -> None:
        call_recorder.step_begins(self._steps_done + 1)
        self._call(lambda probe: probe.on_step_begin())
        self._step_began = self._now()

    def before_update(self) -> None:
        paused_at = self._now()
        self._call(lambda probe: probe.before_update())
        self._step_began += self._now() - paused_at

    def step_ends(self, step: int, loss: Any, reported_norm: Any | None, applied: bool = True) -> None:
        step_time = self._now() - self._step_began
        self._record_step(step, loss, reported_norm, applied, most={"step_time": step_time})
        self._call(lambda probe: probe.on_step_end(step, applied))
        self._context.recorder.stepped()
        call_recorder.step_ends()

    def loss(self, measure: str, step: int, value: float) -> None:
        record_values(self._context, step, {"mean": {measure: value}})

    def finished(self) -> None:
        self._monitor.record_peaks(self._steps_done)
        self._call(lambda probe: probe.on_finish(self._steps_done))

    def before_resume(self) -> None:
        for probe in self._probes:  # unguarded, since a full disk here must lose the attempt, and not just a measure
            probe.before_resume()

    def _record_step(
        self, step: int, loss: Any, reported_norm: Any | None, applied: bool, **more: dict[str, float]
    ) -> None:
        self._steps_done = step
        same = {"applied": float(applied)}
        if applied and reported_norm is not None:
            same["grad_norm"] = float(reported_norm)
        record_values(self._context, step, {"mean": {"loss": float(loss)}, "same": same, **more})

    def _call(self, hook: Callable[[Probe], None]) -> None:
        """A probe that fails on some version costs its own measures, and is never taken for the library's crash."""
        for probe in list(self._probes):
            try:
                with torch.no_grad(), collectives.not_counted():
                    hook(probe)
            except Exception as error:
                if PEER_WENT_AWAY.search(str(error)):
                    raise
                traceback.print_exc()
                self._probes.remove(probe)
                reason = f"{type(error).__name__}: {error}"[:300]
                self._context.recorder.write("probe_failed", probe=probe.name, reason=reason)
