"""Records what a whole run costs: its start-up time and its peak memory."""

from __future__ import annotations

import time

from ...protocol import process_table
from .. import devices, host_memory, network
from ..context import Context


class ResourceMonitor:
    """Create it just before the model is loaded. Peak host memory counts from then, which leaves out the imports."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._created = time.perf_counter()
        self._resident_at_start = host_memory.resident().current

    def record_start_up(self) -> None:
        """Call it once the model is loaded."""
        devices.synchronize(self._context.device)
        times = {"start_time": self._created - self._context.began, "load_time": time.perf_counter() - self._created}
        self._context.recorder.write("values", step=1, most=times)

    def record_peaks(self, step: int, **rank_facts: float) -> None:
        """Call it at the end. It also records where this rank ran, together with `rank_facts`."""
        device = self._context.device
        peaks = {"peak_host_bytes": host_memory.resident().peak - self._resident_at_start}
        on_device = devices.allocated_bytes(device)
        if on_device is not None:
            peaks["peak_device_bytes"] = on_device.peak
        self._context.recorder.write("values", step=step, most=peaks)
        self._context.recorder.write(
            "seat",
            machine=process_table.machine_id(),
            hardware=devices.hardware(device),
            transport=network.transport(device),
            libraries=devices.libraries(device),
            **rank_facts,
        )
