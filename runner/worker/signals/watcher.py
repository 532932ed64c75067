"""The probes, and when each fires. A driver reports its progress here; the records are written from here.

Every rank takes part in gathering a tensor, but only one fingerprints it, so the work and the copy of the initial
weights are spread over the ranks.
"""

from __future__ import annotations

import contextlib
import time
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from .. import devices
from ..context import Context
from ..processes.blame import PEER_WENT_AWAY
from ..protocol import Training
from . import invariants
from .fingerprint import checksum, fingerprint
from .view import View


def update_steps(steps: int) -> set[int]:
    """Never the first alone: Adam turns the sign of a near-zero gradient, which is noise, into a whole step."""
    return {steps, *(2**power for power in range(2, steps.bit_length()))}


class Watcher:
    def __init__(self, context: Context, spec: Training, view: View) -> None:
        self._context, self._spec, self._view = context, spec, view
        self._recorder = context.recorder
        self._initial: dict[str, Any] = {}
        self._failed: set[str] = set()
        self._has_gradients = False
        self._gradients: dict[str, list[float]] | None = None
        self._settings: dict[str, float] = {}
        self._began = 0.0

    def loaded(self, world_size: int) -> None:
        """`world_size` is the driver's own belief, which can differ from what was launched."""
        self._recorder.write("values", step=1, same={"world_size": world_size})
        with self._probe("weights") as enabled:
            if enabled:
                self._initial = {name: master.to("cpu", copy=True) for name, master in self._own(self._view.master)}
                self._recorder.write("facts", elements={name: one.numel() for name, one in self._initial.items()})
                self._write_tensors("weights", 1, {name: fingerprint(one) for name, one in self._initial.items()})

    def step_begins(self) -> None:
        self._gradients, self._settings = None, {}
        self._began = self._now()

    def before_update(self) -> None:
        """Call once the step's gradients are complete, and before anything clips or applies them."""
        paused = self._now()
        with self._probe("optimizer") as enabled:
            if enabled:
                self._settings = _optimizer_settings(self._view.optimizer)
        with self._probe("gradients") as enabled:
            if enabled:
                self._gradients = self._read_gradients()
        self._began += self._now() - paused

    def step_ends(self, step: int, loss: float, reported_norm: Any | None, applied: bool = True) -> None:
        seconds = self._now() - self._began
        same, squares = {"applied": float(applied), **self._settings}, {}
        if applied and reported_norm is not None:
            same["grad_norm"] = float(reported_norm)
        if applied and self._gradients is not None:
            squares["measured_grad_norm"] = sum(numbers[0] ** 2 for numbers in self._gradients.values())
            if not self._has_gradients:
                self._has_gradients = True
                self._write_tensors("gradients", step, self._gradients)
        with self._probe("optimizer") as enabled:
            if enabled and (taken := _optimizer_steps(self._view.optimizer)):
                same["optimizer_steps"] = taken
        self._recorder.write(
            "values", step=step, mean={"loss": loss}, same=same, squares=squares, most={"step_time": seconds}
        )
        with self._probe("update") as enabled:
            if enabled and step in update_steps(self._spec.steps):
                self._write_tensors("update", step, self._read_updates())
        self._recorder.stepped()

    def evaluated(self, measure: str, step: int, loss: float) -> None:
        self._recorder.write("values", step=step, mean={measure: loss})

    def finished(self) -> None:
        """Training is over, so from here on a probe may use means that would have disturbed it."""
        step = self._spec.steps
        with self._probe("second_moment") as enabled:
            if enabled:
                self._inspect_optimizer(step)
        with self._probe("live_weights"):
            self._inspect_weights(step)
        with self._probe("tied"):
            self._recorder.write("check", measure="tied", step=step, broken=invariants.untied(self._view))

    def _read_gradients(self) -> dict[str, list[float]] | None:
        prints, readable = {}, False
        for index, (name, parameter) in enumerate(self._view.parameters()):
            gradient = self._view.gradient(parameter)
            readable |= gradient is not None
            if self._owns(index):
                prints[name] = fingerprint(torch.zeros(1) if gradient is None else gradient)
            self._recorder.alive()
        return prints if readable else None

    def _read_updates(self) -> dict[str, list[float]]:
        return {
            name: fingerprint(master - self._initial[name].to(master.device))
            for name, master in self._own(self._view.master)
        }

    def _inspect_optimizer(self, step: int) -> None:
        prints, rounded = {}, []
        for index, (name, parameter) in enumerate(self._view.parameters()):
            first, second = (self._view.moment(parameter, key) for key in ("exp_avg", "exp_avg_sq"))
            master = self._view.master(parameter)
            if self._owns(index) and first is not None and second is not None:
                prints[name] = fingerprint(second.double().sqrt())
                if second.any() and any(map(invariants.kept_in_half_precision, (first, second, master))):
                    rounded.append(name)
            self._recorder.alive()
        self._write_tensors("second_moment", step, prints)
        self._recorder.write("check", measure="state_precision", step=step, broken=rounded)

    def _inspect_weights(self, step: int) -> None:
        checksums, stale = {}, []
        for name, parameter in self._view.parameters():
            live = self._view.live(parameter)
            checksums[name] = checksum(live)
            if invariants.lags_its_master(live, self._view.master(parameter)):
                stale.append(name)
            self._recorder.alive()
        self._recorder.write("checksums", step=step, tensors=checksums)
        self._recorder.write("check", measure="live_weights", step=step, broken=stale)

    def _own(self, read: Any) -> Iterator[tuple[str, Any]]:
        for index, (name, parameter) in enumerate(self._view.parameters()):
            tensor = read(parameter)
            if self._owns(index):
                yield name, tensor
            self._recorder.alive()

    def _owns(self, index: int) -> bool:
        return index % self._context.world_size == self._context.rank

    def _write_tensors(self, measure: str, step: int, prints: dict[str, list[float]]) -> None:
        self._recorder.write("tensors", measure=measure, step=step, tensors=prints)

    def _now(self) -> float:
        devices.synchronize(self._context.device)
        return time.perf_counter()

    @contextlib.contextmanager
    def _probe(self, name: str) -> Iterator[bool]:
        """A probe that fails on some version costs its own signal, and is never taken for the library's crash."""
        try:
            with torch.no_grad():
                yield self._spec.probes and name not in self._failed
        except Exception as error:
            if PEER_WENT_AWAY.search(str(error)):
                raise
            traceback.print_exc()
            self._failed.add(name)
            self._recorder.write("probe_failed", probe=name, reason=f"{type(error).__name__}: {error}"[:300])


def _optimizer_settings(optimizer: Any) -> dict[str, float]:
    settings: dict[str, float] = {}
    for number, group in enumerate(optimizer.param_groups):
        values = {key: group[key] for key in ("lr", "eps", "weight_decay") if key in group}
        values |= dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
        settings |= {f"{key}.{number}": float(value) for key, value in values.items()}
    return settings


def _optimizer_steps(optimizer: Any) -> float | None:
    holders = [*optimizer.state.values(), *optimizer.param_groups]
    return max((float(holder["step"]) for holder in holders if "step" in holder), default=None)
