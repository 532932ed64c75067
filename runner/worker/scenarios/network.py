"""Train, to show that the collectives are right. In a timed run, time each alone at each message size."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from ...protocol.task_specs import TrainingSpec
from .. import devices
from ..context import Context
from ..inputs.rows import Rows
from ..recording.interleaver import Interleaver
from ..recording.resource_monitor import ResourceMonitor
from . import train

_WARM_UP = 2
_BYTES_A_SAMPLE = 1 << 20  # small messages are sent many times, so that the clock's own cost does not show


def run(context: Context, spec: TrainingSpec, rows: Rows) -> None:
    """Runs this rank's part of the scenario."""
    if not spec.timed_steps:
        train.run(context, spec, rows)
        return
    monitor = ResourceMonitor(context)
    ranks = context.world_size
    dist.init_process_group(context.placement.backend)
    monitor.record_start_up()
    interleaver = Interleaver(context)
    interleaver.join()
    for size in spec.message_bytes:
        whole = torch.zeros(max(1, size // 4 // ranks) * ranks, device=context.device)
        for name, call in _collectives(whole, ranks).items():
            times = _time(call, spec.timed_steps, min(16, max(1, _BYTES_A_SAMPLE // size)), context, interleaver)
            context.recorder.write("facts", warmed_up=True)
            for sample, seconds in enumerate(times, start=1):
                context.recorder.write("values", step=sample, most={f"collective_time.{name}.{size}": seconds})
    turn_facts = interleaver.facts()
    interleaver.pass_turn()  # for the others' last sample
    interleaver.leave()
    monitor.record_peaks(spec.timed_steps, **turn_facts)


def _collectives(whole: torch.Tensor, ranks: int) -> dict[str, Callable[[], object]]:
    shard = whole[: len(whole) // ranks].clone()
    other = whole.clone()
    return {
        "all_reduce": lambda: dist.all_reduce(whole),
        "all_gather": lambda: dist.all_gather_into_tensor(whole, shard),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(shard, whole),
        "all_to_all": lambda: dist.all_to_all_single(other, whole),
        "broadcast": lambda: dist.broadcast(whole, 0),
    }


def _time(
    call: Callable[[], object], samples: int, calls: int, context: Context, interleaver: Interleaver
) -> list[float]:
    times = []
    for _ in range(_WARM_UP + samples):
        interleaver.pass_turn()
        dist.barrier()
        devices.synchronize(context.device)
        began = time.perf_counter()
        for _ in range(calls):
            call()
        devices.synchronize(context.device)
        times.append((time.perf_counter() - began) / calls)
        context.recorder.alive()
    return times[_WARM_UP:]
