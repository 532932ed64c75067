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
from safetensors import safe_open
from safetensors.torch import save_file

from ...protocol.messages import RESUMED
from ...protocol.task_specs import TrainingSpec
from .. import devices
from ..context import Context
from ..runtime.root_cause import PEER_WENT_AWAY
from ..state.reader import StateReader
from . import effective_config, invariants
from .fingerprint import checksum, fingerprint
from .gradients import GradientReader, Prints
from .resource_monitor import ResourceMonitor


def update_steps(steps: int) -> set[int]:
    """Never the first alone: Adam turns the sign of a near-zero gradient, which is noise, into a whole step."""
    return {steps, *(2**power for power in range(2, steps.bit_length()))}


class ProbeRunner:
    state_reader: StateReader

    def __init__(self, context: Context, spec: TrainingSpec) -> None:
        self._context, self._spec = context, spec
        self._recorder = context.recorder
        self._initial: dict[str, Any] = {}
        self._failed: set[str] = set()
        self._prefix = RESUMED if context.phase > 1 else ""
        self._has_gradients = context.phase > 1
        self._squares: float | None = None
        self._gradients: Prints = {}
        self._settings: dict[str, float] = {}
        self._began = 0.0
        self._monitor = ResourceMonitor(context)
        self._metered = context.phase == 1 and spec.driver != "reference"

    def loaded(self, state_reader: StateReader, world_size: int) -> None:
        """`world_size` is the driver's own belief, which can differ from what was launched."""
        self.state_reader, self._reader = state_reader, GradientReader(self._context, state_reader)
        if self._context.phase > 1:
            self._initial = self._recall_initial()
            return
        self._monitor.loaded()
        self._recorder.write("values", step=1, same={"world_size": world_size})
        with self._probe("weights") as enabled:
            if enabled:
                self._initial = {name: one.to("cpu", copy=True).contiguous() for name, one in self._own_masters()}
                self._recorder.write("facts", elements={name: one.numel() for name, one in self._initial.items()})
                self._write_tensors("weights", 1, {name: fingerprint(one) for name, one in self._initial.items()})

    def configured(self, engine: Any) -> None:
        if self._spec.probes and self._context.rank == 0 and self._context.phase == 1:
            with contextlib.suppress(Exception):  # only for the report, and a probe must not fail on one rank alone
                self._recorder.write("facts", effective_config=effective_config.of(engine))

    def keep_initial(self) -> None:
        """For a later phase, whose updates must count from the same weights."""
        save_file(self._initial, self._context.scratch / f"initial-{self._context.rank}.safetensors")

    def step_begins(self) -> None:
        self._squares, self._settings = None, {}
        with self._probe("collectives") as enabled:
            if enabled and self._metered:
                self._monitor.count_from_here()
        self._began = self._now()

    def before_update(self) -> None:
        """Call once the step's gradients are complete, and before anything clips or applies them."""
        paused = self._now()
        self._monitor.count(False)
        with self._probe("optimizer") as enabled:
            if enabled:
                self._settings = _optimizer_settings(self.state_reader.optimizer)
        with self._probe("gradients") as enabled:
            if enabled:
                self._squares, self._gradients = self._reader.read(whole=not self._has_gradients)
        self._monitor.count(True)
        self._began += self._now() - paused

    def step_ends(self, step: int, loss: float, reported_norm: Any | None, applied: bool = True) -> None:
        costs = {"step_time": self._now() - self._began, **self._monitor.counted()}
        with self._probe("memory") as enabled:
            if enabled and self._metered:
                costs |= self._monitor.growth()
        same, squares = {"applied": float(applied), **self._settings}, {}
        if applied and reported_norm is not None:
            same["grad_norm"] = float(reported_norm)
        if applied and self._squares is not None:
            squares["measured_grad_norm"] = self._squares
            if not self._has_gradients:
                self._has_gradients = True
                self._write_tensors("gradients", step, self._gradients)
        with self._probe("optimizer") as enabled:
            if enabled and (taken := _optimizer_steps(self.state_reader.optimizer)):
                same["optimizer_steps"] = taken
        self._write_values(step, mean={"loss": loss}, same=same, squares=squares, most=costs)
        with self._probe("update") as enabled:
            if enabled and step in update_steps(self._spec.steps):
                self._write_tensors("update", step, self._read_updates())
        self._recorder.stepped()

    def loss(self, measure: str, step: int, value: float) -> None:
        """A loss beside the training loss, as this rank has it."""
        self._write_values(step, mean={measure: value})

    def finished(self) -> None:
        """Training is over, so from here on a probe may use means that would have disturbed it."""
        step = self._spec.steps
        self._monitor.finished(step)
        with self._probe("second_moment") as enabled:
            if enabled:
                self._inspect_optimizer(step)
        with self._probe("live_weights"):
            self._inspect_weights(step)
        with self._probe("tied"):
            self._recorder.write("check", measure="tied", step=step, broken=invariants.untied(self.state_reader))

    def _recall_initial(self) -> dict[str, Any]:
        own = {name for index, (name, _) in enumerate(self.state_reader.parameters()) if self._context.owns(index)}
        initial: dict[str, Any] = {}
        for path in self._context.scratch.glob("initial-*.safetensors"):
            with safe_open(path, "pt") as file:
                initial |= {name: file.get_tensor(name) for name in own & set(file.keys())}
        return initial

    def _read_updates(self) -> Prints:
        return {
            name: fingerprint(master - self._initial[name].to(master.device)) for name, master in self._own_masters()
        }

    def _inspect_optimizer(self, step: int) -> None:
        prints, rounded = {}, []
        state = (
            self.state_reader.moments("exp_avg"),
            self.state_reader.moments("exp_avg_sq"),
            self.state_reader.masters(),
        )
        for index, ((name, _), first, second, master) in enumerate(
            zip(self.state_reader.parameters(), *state, strict=True)
        ):
            if self._context.owns(index) and first is not None and second is not None:
                prints[name] = fingerprint(second.double().sqrt())
                if second.any() and any(map(invariants.kept_in_half_precision, (first, second, master))):
                    rounded.append(name)
            self._recorder.alive()
        self._write_tensors("second_moment", step, prints)
        self._recorder.write("check", measure="state_precision", step=step, broken=rounded)

    def _inspect_weights(self, step: int) -> None:
        checksums, stale = {}, []
        for (name, parameter), master in zip(self.state_reader.parameters(), self.state_reader.masters(), strict=True):
            live = self.state_reader.live(parameter)
            checksums[name] = checksum(live)
            if invariants.lags_its_master(live, master):
                stale.append(name)
            self._recorder.alive()
        self._recorder.write("checksums", step=step, tensors=checksums)
        self._recorder.write("check", measure="live_weights", step=step, broken=stale)

    def _own_masters(self) -> Iterator[tuple[str, Any]]:
        for index, ((name, _), master) in enumerate(
            zip(self.state_reader.parameters(), self.state_reader.masters(), strict=True)
        ):
            if self._context.owns(index):
                yield name, master
            self._recorder.alive()

    def _write_values(self, step: int, **by_rule: dict[str, float]) -> None:
        named = {rule: {self._prefix + name: one for name, one in values.items()} for rule, values in by_rule.items()}
        self._recorder.write("values", step=step, **named)

    def _write_tensors(self, measure: str, step: int, prints: Prints) -> None:
        self._recorder.write("tensors", measure=self._prefix + measure, step=step, tensors=prints)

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
