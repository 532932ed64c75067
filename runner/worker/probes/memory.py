"""Records how much host and GPU memory each step leaves allocated, which shows a leak."""

from __future__ import annotations

import gc
import time

from .. import devices, host_memory
from ..context import Context
from .base import Probe, ProbeConfig

# What a finished collective still holds could read as a leak. gloo's thread frees it just after the caller goes on,
# and torch's watchdog for NCCL when it next wakes, which is every 100 ms.
_FREED_WITHIN_S = {"gloo": 0.005, "nccl": 0.11}
_STEADY_WITHIN_BYTES = 8 * 1024  # far below a leak, so there is nothing to wait for


class MemoryProbe(Probe):
    """The growth since the last step of memory that the garbage collector cannot free."""

    name = "memory"
    order = 20

    def __init__(self, context: Context, config: ProbeConfig) -> None:
        super().__init__(context, config)
        self._previous: dict[str, int] = {}

    def on_step_end(self, step: int, applied: bool) -> None:
        if step > self.config.steps_with_costs:
            return
        if not self._previous:
            gc.freeze()  # so that each collection walks only what the steps have made
        gc.collect()
        current = self._bytes_in_use()
        if not self._is_steady(current):
            time.sleep(_FREED_WITHIN_S[self.context.placement.backend])
            gc.collect()
            current = self._bytes_in_use()
        self.record_values(step, most={name: current[name] - size for name, size in self._previous.items()})
        self._previous = current

    def _is_steady(self, current: dict[str, int]) -> bool:
        changes = [abs(current[name] - size) for name, size in self._previous.items()]
        return bool(changes) and max(changes) < _STEADY_WITHIN_BYTES

    def _bytes_in_use(self) -> dict[str, int]:
        """By the name of the measure, each figure that this machine can give."""
        on_device = devices.allocated_bytes(self.context.device)
        on_host = host_memory.in_use()
        sizes = {}
        if on_host is not None:
            sizes["host_growth"] = on_host
        if on_device is not None:
            sizes["device_growth"] = on_device.current
        return sizes
