"""The observer of a traced run, which is made to find where a failing cell first goes wrong."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from ...protocol.module_points import Kind, ModulePoint
from .. import rounding_noise
from ..context import Context
from ..probes.base import ProbeConfig
from ..state.fingerprint import PROJECTIONS, fingerprint
from ..state.reader import StateReader
from . import module_hooks
from .probe_runner import ProbeRunner


class LastStepTaken(BaseException):
    """Ends a built-in cell early, from inside any library's loop."""


class ModuleObserver(ProbeRunner):
    """Writes one `modules` record for each traced step, with every point of every module."""

    def __init__(
        self, context: Context, traced_steps: Collection[int], last_step: int | None = None, adds_noise: bool = False
    ) -> None:
        super().__init__(context, ProbeConfig(last_step, enabled=False))
        self._traced_steps = traced_steps
        self._adds_noise = adds_noise
        self._hooks = module_hooks.install()
        self._masters: dict[str, list[float]] = {}
        self._gradients: dict[str, list[float]] = {}

    def loaded(self, state: StateReader, world_size: int) -> None:
        super().loaded(state, world_size)
        self._masters = self._read_masters()
        if self._adds_noise:
            rounding_noise.add_to_layers(state.model, seed=1, of_any_class=True)

    def before_update(self) -> None:
        if self._hooks.enabled:
            with torch.no_grad():
                parameters = self.state.parameters()
                self._gradients = {name: self._value(self.state.gradient(weight)) for name, weight in parameters}

    def step_ends(self, step: int, loss: Any, reported_norm: Any | None, applied: bool = True) -> None:
        super().step_ends(step, loss, reported_norm, applied)
        of_the_passes = self._take_from_the_hooks()
        at_the_start = self._masters
        self._hooks.enabled = step + 1 in self._traced_steps
        if step in self._traced_steps or self._hooks.enabled:
            self._masters = self._read_masters()
        if step in self._traced_steps:
            points = _points("start", at_the_start) | of_the_passes
            points |= _points("reduced_gradient", self._gradients) | _points("updated", self._masters)
            rows = [[*point, *value] for point, value in points.items()]
            self._context.recorder.write("modules", step=step, resumed=self._context.phase > 1, points=rows)
        if step == self._config.last_step:
            raise LastStepTaken

    def _take_from_the_hooks(self) -> dict[ModulePoint, list[float]]:
        """Those of the trained model. Any other model's, and the wrappers' around it, are dropped."""
        module_names = {id(module): name for name, module in self.state.modules()}
        points = {}
        for key, value in self._hooks.take().items():
            if key.module_id in module_names:
                name = ".".join(filter(None, (module_names[key.module_id], key.parameter)))
                points[ModulePoint(key.kind, name, key.call)] = value
        return points

    def _read_masters(self) -> dict[str, list[float]]:
        with torch.no_grad():
            masters = self.state.masters()
            return {name: self._value(next(masters)) for name, _ in self.state.parameters()}

    def _value(self, tensor: Any | None) -> list[float]:
        self._context.recorder.alive()
        return [0.0] * (1 + PROJECTIONS) if tensor is None else [tensor.numel(), *fingerprint(tensor)[1:]]


def _points(kind: Kind, values: dict[str, list[float]]) -> dict[ModulePoint, list[float]]:
    return {ModulePoint(kind, name): value for name, value in values.items()}
