"""Faults that change no result, and cost time, memory or bandwidth."""

from __future__ import annotations

import threading
import time
from typing import Any

import torch

from injected_faults.hooks import after_step, on_engine


def slow_down(engine: Any, share: float, every: int) -> None:
    """Spins after a step, for a share of the time that the steps have taken since the last spin.

    A step begins with its first forward pass, since before that a timed run waits for its turn.
    """
    step = engine.step
    forward_times: list[float] = []
    step_times: list[float] = []

    def slower(*arguments: Any, **options: Any) -> None:
        boundary = engine.is_gradient_accumulation_boundary()
        step(*arguments, **options)
        if not boundary:
            return
        step_times.append(time.perf_counter() - forward_times[0])
        forward_times.clear()
        if len(step_times) == every:
            spin(share * sum(step_times))
            step_times.clear()

    engine.register_forward_pre_hook(lambda *_: forward_times.append(time.perf_counter()), prepend=True)
    engine.step = slower


def spin(seconds: float) -> None:
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


@on_engine
def ten_percent_slower(engine: Any) -> None:
    slow_down(engine, 0.1, every=1)


@on_engine
def a_stall_every_fifth_step(engine: Any) -> None:
    slow_down(engine, 0.3, every=5)


@on_engine
def a_thread_that_never_rests(engine: Any) -> None:
    """It seldom holds the GIL, so it slows another stack on the same core as much as its own."""

    def work() -> None:
        square = torch.ones(512, 512)
        while True:
            square @ square

    threading.Thread(target=work, daemon=True).start()


@after_step
def one_tensor_leaks_each_step(engine: Any) -> None:
    if engine.global_rank == engine.world_size - 1:
        vars(engine).setdefault("leaked", []).append(torch.ones(128, 128, device=engine.device))


@after_step
def a_needless_large_all_reduce(engine: Any) -> None:
    torch.distributed.all_reduce(torch.zeros(1 << 18, device=engine.device))
