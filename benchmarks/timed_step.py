"""A timed step against a step of a bare loop. The two are interleaved, as two stacks are."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.harness import PEERS, run, step_times
from runner.launch import command, jobs
from runner.protocol.interleaving import Interleaving
from runner.protocol.messages import JobStep
from runner.scheduler import timing
from runner.store.collect import Collector, read_attempt
from runner.store.folder import AttemptSpec, RunFolder

# One rank, since gloo's waits would scatter the steps of two by far more than is being measured.
_CELL = ("matrix.zero_stage=2", "steps=6", "procs_per_node=1", "device=cpu")
_TIMING = ("timing.enabled=true", "timing.steps=50")


def measure(out: Path, pairs: int) -> list[tuple[float, float]]:
    """For each pair of fresh processes: the median timed step in seconds, and its ratio to the bare loop's."""
    (cell,) = run(out, *_CELL, *_TIMING).cells
    folder = RunFolder(out)
    job = jobs.read_all(folder)[-1]
    steps_a_turn = timing.steps_a_turn(Collector(folder).evidence().first_ended("baseline", cell.id))
    return [_pair(folder, job, number, steps_a_turn) for number in range(pairs)]


def _pair(folder: RunFolder, job: jobs.Job, number: int, steps_a_turn: int) -> tuple[float, float]:
    """Starts the worker on a copy of one of the job's timed tasks."""
    (launch,) = job.job_steps
    job_step = JobStep.read(folder.path / launch.step_file)
    task = job_step.tasks[0]
    attempt = folder.new_attempt("baseline", "benchmark", AttemptSpec(task.token, [1], False, "", task.spec))
    of_the_loop = folder.path / f"bare-{number}"
    of_the_loop.mkdir()
    order = Interleaving(task.token, [str(attempt), str(of_the_loop)], 0, steps_a_turn)
    task = replace(task, folder=str(attempt), interleaving=asdict(order))
    launch = launch.model_copy(update={"step_file": Path(f"benchmark-{number}.json")})
    folder.write(launch.step_file, json.dumps(asdict(replace(job_step, tasks=[task], together=[]))))

    env = command.environment(launch, os.environ) | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(jobs.WORKER_FOLDER)}
    rendezvous = ["--node=0", "--host=127.0.0.1", "--listen=127.0.0.1", "--port=0"]
    worker = command.worker(launch, rendezvous, {})
    with subprocess.Popen(worker, cwd=folder.path, env=env, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as ours:
        loop = [
            launch.python,
            PEERS / "train_in_turn.py",
            *map(json.dumps, (task.spec, asdict(replace(order, place=1)))),
        ]
        bare = step_times(
            subprocess.run(loop, cwd=folder.path, env=env, capture_output=True, text=True, check=True).stdout
        )
        ours.wait()

    timed = read_attempt(folder.path / attempt).series("step_time")
    warm = [seconds for index, seconds in enumerate(bare) if index % (steps_a_turn + 1)]
    ratios = [seconds / warm[step - 1] for step, seconds in timed.items()]
    return statistics.median(timed.values()), statistics.median(ratios)
