"""Made-up evidence of times, memory and collectives."""

from dataclasses import replace

import numpy as np

from runner.judge import timed_runs
from runner.store.attempt import SCALAR, STACK_CHECK, Attempt, Trace
from tests.support.fake_evidence import Run, healthy

RANK_FACTS = {"rank": 0, "machine": "m1", "hardware": "A100", "transport": "IB", "libraries": {}}
MIB = 2**20
GIB = 2**30


def series(values):
    return Trace(tuple(range(1, len(values) + 1)), SCALAR, np.reshape(values, (-1, 1, 1)).astype(float))


def costing(calls=60, sent=MIB, growth=(0,) * 12, attempt=None, **rank_facts):
    attempt = attempt or healthy(20)
    traces = {"collectives": [calls] * 12, "collectives.all_gather": [calls - 2] * 12, "collective_bytes": [sent] * 12}
    traces = {name: series(values) for name, values in (traces | {"host_growth": growth}).items()}
    return replace(attempt, traces=attempt.traces | traces, rank_facts=(RANK_FACTS | rank_facts,))


def clocked(times, peak=1000 * MIB, job="jobs/1", measure="step_time", **rank_facts):
    traces = {measure: series(np.broadcast_to(times, 20)), "peak_device_bytes": series([peak])}
    return Attempt("", "", 1, "ok", traces=traces, job=job, rank_facts=(RANK_FACTS | rank_facts,))


def interleaved(attempt, **rank_facts):
    fair = {"missed_a_turn": False, "had_worker_processes": False, "cores_used_while_waiting": 0.002}
    by_rank = tuple(facts | fair | rank_facts for facts in attempt.rank_facts)
    return replace(attempt, interleaved=True, job=attempt.job or "jobs/1", rank_facts=by_rank)


def with_memory(run, host=64 * GIB, device=80 * GIB, **peaks):
    """The machine's memory is known, and so are the cells' peaks."""
    machine = Attempt("", "", 1, "ok", facts={"host_memory_bytes": host, "memory_bytes": device})
    traces = {name: series([size]) for name, size in ({"peak_host_bytes": MIB} | peaks).items()}
    for cell in run.plan.cells:
        run.on_both(replace(healthy(20), traces=healthy(20).traces | traces), task=cell.id)
    return run.on_both(machine, task=STACK_CHECK)


def timed(pairs, *arguments, asked="timing.enabled=true", **options):
    run = Run(asked, *(arguments or ["matrix.zero_stage=2"]), **options)
    for cell in run.plan.cells:
        for number, pair in enumerate(pairs(cell) if callable(pairs) else pairs, start=1):
            for stack, attempt in zip(("baseline", "candidate"), pair, strict=True):
                run.set(stack, attempt, task=timed_runs.task(cell.id, number))
    return run


def noisy(factor, noise, count, seed=0):
    wobble = np.exp(np.random.default_rng(seed).normal(0, noise, count))
    return [(clocked(0.1), clocked(0.1 * factor * one)) for one in wobble]
