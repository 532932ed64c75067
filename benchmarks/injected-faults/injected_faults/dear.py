"""Faults that change no result, and cost time, memory or bandwidth."""

from __future__ import annotations

import time
from typing import Any

import torch

from injected_faults.hooks import after_step, on_engine


def slow_down(engine: Any, share: float, every: int) -> None:
    """Spins after a step, for a share of the time since the last spin. The first step's time holds the loading."""
    step, since = engine.step, [0.0]

    def slower(*arguments: Any, **options: Any) -> None:
        boundary = engine.is_gradient_accumulation_boundary()
        step(*arguments, **options)
        if boundary and (engine.global_steps % every == 0 or not since[0]):
            until = time.perf_counter() + share * (time.perf_counter() - since[0] if since[0] else 0)
            while time.perf_counter() < until:
                pass
            since[0] = time.perf_counter()

    engine.step = slower


@on_engine
def ten_percent_slower(engine: Any) -> None:
    slow_down(engine, 0.1, every=1)


@on_engine
def a_stall_every_fifth_step(engine: Any) -> None:
    slow_down(engine, 0.3, every=5)


@after_step
def one_tensor_leaks_each_step(engine: Any) -> None:
    if engine.global_rank == engine.world_size - 1:
        vars(engine).setdefault("leaked", []).append(torch.ones(128, 128, device=engine.device))


@after_step
def a_needless_large_all_reduce(engine: Any) -> None:
    torch.distributed.all_reduce(torch.zeros(1 << 18, device=engine.device))
