"""What a run costs, apart from its step times: start-up, memory, and the collectives of each step."""

from __future__ import annotations

import gc
import time

from ...protocol import process_table
from .. import devices, network
from ..context import Context
from . import collectives, host_memory

# gloo's thread frees a collective's tensors just after the caller goes on. Counted, they could read as a leak.
_WAIT_FOR_GLOO_S = 0.005


class ResourceMonitor:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._made, self._resident = time.perf_counter(), host_memory.resident()[0]
        self._tally: collectives.CollectiveCounter | None = None
        self._held: dict[str, int] = {}

    def loaded(self) -> None:
        devices.synchronize(self._context.device)
        times = {"start_time": self._made - self._context.began, "load_time": time.perf_counter() - self._made}
        self._context.recorder.write("values", step=1, most=times)

    def count_from_here(self) -> None:
        self._tally = collectives.tally()
        self._tally.begin()

    def count(self, counting: bool) -> None:
        if self._tally:
            self._tally.counting = counting

    def counted(self) -> dict[str, float]:
        if self._tally is None:
            return {}
        self._tally.counting = False
        kinds = {f"collectives.{kind}": calls for kind, calls in self._tally.calls.items()}
        return {"collectives": self._tally.calls.total(), "collective_bytes": self._tally.bytes, **kinds}

    def growth(self) -> dict[str, float]:
        """Since the last call, of what cannot be collected."""
        if not self._held:
            gc.freeze()  # so that each collection walks only what the steps have made
        time.sleep(_WAIT_FOR_GLOO_S)
        gc.collect()
        on_device = devices.held_bytes(self._context.device)
        readings = {"host_growth": host_memory.in_use(), "device_growth": on_device and on_device[0]}
        before, self._held = self._held, {name: size for name, size in readings.items() if size is not None}
        return {name: self._held[name] - size for name, size in before.items()}

    def finished(self, step: int, **own: float) -> None:
        """The host's peak is counted from the start of loading, which leaves out the libraries' code."""
        device = self._context.device
        peaks = {"peak_host_bytes": host_memory.resident()[1] - self._resident}
        if on_device := devices.held_bytes(device):
            peaks["peak_device_bytes"] = on_device[1]
        self._context.recorder.write("values", step=step, most=peaks)
        where = {"machine": process_table.machine_id(), "hardware": devices.hardware(device)}
        loaded = {"transport": network.transport(device), "libraries": devices.libraries(device)}
        self._context.recorder.write("seat", **where, **loaded, **own)
