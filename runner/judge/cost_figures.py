"""What a cell costs on one stack, as numbers. Nothing here judges."""

from __future__ import annotations

import statistics
from collections import Counter

import numpy as np

from runner.judge import profiles
from runner.judge.verdict import Costs
from runner.plan import flops
from runner.plan.cells import Cell, Plan
from runner.store.attempt import Array, Attempt

GROWTH_FROM = 3  # the optimizer's state and ZeRO's buffers come before
GROWTH_STEPS = 6
_WARM_UP_STEPS = 2
_MEDIANS = ("forward_time", "backward_time", "optimizer_time", "start_time", "load_time")
_PEAKS = ("peak_device_bytes", "peak_host_bytes")


def costs(
    cell: Cell, plan: Plan, checked: Attempt, timed: list[Attempt], profiled: Attempt | None, shape: dict[str, float]
) -> Costs:
    """The costs from the timed runs. Where there are none, they are those of `checked`, the run with probes."""
    runs = timed or [checked]
    first_step = 0 if timed else _WARM_UP_STEPS  # a timed run does not record its warm-up
    steps = [run.columns("step_time")[1][first_step:] for run in runs]
    step_s = _median([float(np.median(times)) for times in steps if len(times)])
    tokens = checked.facts.get("tokens_per_step")  # not known of a user's command
    speed = tokens / step_s if tokens and step_s else None
    hardware = sorted({facts["hardware"] for run in runs for facts in run.rank_facts})
    slowest = Counter(
        max(run.rank_facts, key=lambda facts: facts.get("forward_time", 0))["rank"] for run in timed if run.rank_facts
    )
    return Costs.model_validate(
        {
            "timed_runs": len(timed),
            "tokens_per_second": speed,
            "tokens_per_second_per_device": speed and speed / cell.ranks,
            "step_time": _distribution(np.concatenate(steps)),
            "flop_utilisation": speed and flops.utilisation(cell, plan, shape, hardware, speed),
            "slowest_rank": slowest.most_common(1)[0][0] if slowest and speed else None,
            "python_calls": profiles.calls(profiled, "functions"),
            "operator_calls": profiles.calls(profiled, "operators"),
            "bus_bandwidth": _bus_bandwidth(timed, cell.ranks),
            "hardware": hardware,
            "transports": transports(checked),
            "libraries": checked.rank_facts[0]["libraries"] if checked.rank_facts else {},
        }
        | {name: _typical(runs, name) for name in (*_MEDIANS, *_PEAKS)}
        | {name: growth(checked, name) for name in ("device_growth", "host_growth")}
        | {name: per_step(checked, name) for name in ("collectives", "collective_bytes")}
    )


def per_step(attempt: Attempt, measure: str) -> float | None:
    """The mean over the steps, except the first, at which ZeRO-3 only traces, and any that fp16 skipped."""
    counted, _ = attempt.columns("collectives")
    steps_taken, applied = attempt.columns("applied")
    steps = counted[(counted > 1) & np.isin(counted, steps_taken[applied != 0])]
    recorded, values = attempt.columns(measure)  # a kind of collective is absent from a step that has none
    return float(values[np.isin(recorded, steps)].sum() / len(steps)) if len(steps) else None


def growth(attempt: Attempt, measure: str) -> float | None:
    """The bytes by which memory grows in a step, or None with too few steps.

    It is the lower median, since a leak shows at every step, and a cache that fills only at some.
    """
    steps, changes = attempt.columns(measure)
    changes = np.sort(changes[steps >= GROWTH_FROM])
    return float(changes[(len(changes) - 1) // 2]) if len(changes) > GROWTH_STEPS - GROWTH_FROM else None


def transports(attempt: Attempt) -> list[str]:
    """What carried the ranks' collectives, as far as they said."""
    return sorted({facts["transport"] for facts in attempt.rank_facts if facts["transport"]})


def collective_times(attempt: Attempt) -> dict[str, tuple[str, int]]:
    """By measure, the collective and the bytes of its message."""
    named = {name: name.split(".") for name in attempt.traces if name.startswith("collective_time.")}
    found = {name: (collective, int(size)) for name, (_, collective, size) in named.items()}
    return dict(sorted(found.items(), key=lambda item: item[1]))


def _bus_bandwidth(timed: list[Attempt], ranks: int) -> dict[str, dict[int, float]]:
    """As nccl-tests define it, so that it can be held against a link's speed whatever the ranks."""
    table: dict[str, dict[int, float]] = {}
    for measure, (collective, size) in collective_times(timed[0]).items() if timed else ():
        share = {"all_reduce": 2 * (ranks - 1) / ranks, "broadcast": 1.0}.get(collective, (ranks - 1) / ranks)
        table.setdefault(collective, {})[size] = share * size / (_typical(timed, measure) or np.inf)
    return table


def _distribution(times: Array) -> dict[str, float]:
    if not len(times):
        return {}
    points = np.quantile(times, [0, 0.1, 0.5, 0.9, 1]).tolist()
    return dict(zip(("min", "p10", "median", "p90", "max"), points, strict=True)) | {"mean": float(times.mean())}


def _typical(runs: list[Attempt], measure: str) -> float | None:
    return _median([statistics.median(run.series(measure).values()) for run in runs if measure in run.traces])


def _median(values: list[float]) -> float | None:
    return statistics.median(values) if values else None
