"""The runner's own speed, each figure as a ratio to something that is measured in the same run."""

from __future__ import annotations

import argparse
import json
import os
import random
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import scale, timed_step
from benchmarks.harness import OFF_THE_NETWORK, PEERS, print_table, run, step_times
from runner.judge import ratios
from runner.store.collect import Collector
from runner.store.folder import AttemptSpec, RunFolder

Row = tuple[str, str, str, str, bool]
_SWEEP = ("matrix.zero_stage=0,1,2,3", "matrix.grad_accum=1,2", "matrix.attention=sdpa,eager")
_SWEEP += ("matrix.checkpointing=none,non_reentrant,reentrant", "steps=20", "device=cpu")
_STEP_PAIRS = 20


def main() -> int:
    parts: dict[str, Callable[[Path], Iterator[Row]]] = {
        "sweep": _sweep,
        "step": _step,
        "reuse": _reuse,
        "scale": _scale,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"some of {', '.join(parts)}")
    parser.add_argument("--out", type=Path, default=Path("results/benchmark-speed"))
    options = parser.parse_args()
    rows = []
    for name in options.parts:
        shutil.rmtree(out := (options.out / name).absolute(), ignore_errors=True)
        out.mkdir(parents=True)
        for row in parts[name](out):
            print(*row, sep=" | ", flush=True)
            rows.append([*row[:-1], "yes" if row[-1] else "**no**"])
    print_table(["Work", "Against", "Target", "Measured", "Met"], rows)
    return int(any(row[-1] != "yes" for row in rows))


def _sweep(out: Path) -> Iterator[Row]:
    run(out / "warm", "matrix.zero_stage=1", "steps=2", "device=cpu")  # builds the stack, and compiles its bytecode
    ours, verdict = _timed(lambda: run(out / "run", *_SWEEP, "cache=false"))
    assert (len(verdict.cells), verdict.qualified) == (48, True)
    (cells := out / "cells").mkdir()
    # PEER_CELLS=12 gives the peers a random quarter, and scales their times up. Each cell costs them the same start.
    sample = random.Random(0).sample(verdict.cells, int(os.environ.get("PEER_CELLS", len(verdict.cells))))
    scale_up = len(verdict.cells) / len(sample)
    for number, cell in enumerate(sample):
        (cells / f"c{number}.json").write_text(json.dumps(_spec(out / "run", cell.id)))
    subprocess.run([sys.executable, "-m", "venv", out / "peers"], check=True)
    peers = ("reframe-hpc", "hydra-core", "hydra-submitit-launcher")
    subprocess.run([out / "peers/bin/pip", "install", "--quiet", "--quiet", *peers], check=True)

    def under(*command: object) -> float:
        env = os.environ | {"CELLS": str(cells), "LAUNCH": shlex.join(_torchrun(out / "run"))}
        with (out / "peers.log").open("a") as log:
            return _timed(
                lambda: subprocess.run(list(map(str, command)), cwd=out, env=env, stdout=log, stderr=log, check=True)
            )[0]

    # One cell at a time, since its two ranks fill two cores. The local submitit launcher has no other limit.
    names = ",".join(path.stem for path in cells.glob("*.json"))
    by_hydra = ("-m", f"+cell={names}", "hydra/launcher=submitit_local", "hydra.sweeper.max_batch_size=1")
    hydra = scale_up * under(out / "peers/bin/python", PEERS / "under_hydra.py", *by_hydra)
    reframe = scale_up * under(
        out / "peers/bin/reframe", "-c", PEERS / "under_reframe.py", "--run", "--exec-policy=serial"
    )
    gain, both = min(hydra, reframe) / ours, f"ReFrame, {reframe:.0f} s; Hydra with submitit, {hydra:.0f} s"
    yield f"48 cells of 20 steps, {ours:.0f} s", both, "10x faster", f"{gain:.1f}x", gain >= 10
    bare = scale_up * sum(sum(step_times(path.read_text())) for path in cells.glob("*.out"))
    yield (
        "The same",
        f"Its bare training steps, {bare:.0f} s",
        "At most 1.5x",
        f"{ours / bare:.2f}x",
        ours <= 1.5 * bare,
    )


def _step(out: Path) -> Iterator[Row]:
    seconds, of_each_pair = zip(*timed_step.measure(out / "run", _STEP_PAIRS), strict=True)
    ratio, low, high = ratios.interval(of_each_pair, 1)
    work, measured = (
        f"A timed step, {1000 * statistics.median(seconds):.1f} ms",
        f"{ratio:.3f}x ({low:.3f} to {high:.3f})",
    )
    yield work, "A bare loop", "Within 2%", measured, low >= 0.98 and high <= 1.02


def _reuse(out: Path) -> Iterator[Row]:
    sweep = ("+sweep=hpz", "device=cpu", f"seed={time.time_ns() % 2**31}")  # so that the first finds nothing kept
    first = _timed(lambda: run(out / "first", *sweep, "candidate.deepspeed=0.18.3"))[0]
    second = _timed(lambda: run(out / "second", *sweep, "candidate.deepspeed=0.18.4"))[0]
    evidence = Collector(RunFolder(out / "second")).evidence()
    own = [
        one
        for (stack, _), tries in evidence.attempts.items()
        for one in tries
        if stack == "baseline" and one.rank_facts
    ]
    reused = sum(bool(one.reused_from) for one in own)
    measured = f"{reused} of {len(own)} reused; {second / first:.2f}x the time"
    yield (
        f"A second candidate, {second:.0f} s",
        f"The first, {first:.0f} s",
        "Baseline reused",
        measured,
        reused == len(own),
    )


def _scale(out: Path) -> Iterator[Row]:
    (few_s, _), (many_s, peak) = scale.measure(out, (100, 1000))
    measured, met = f"{many_s / few_s:.1f}x; {peak / 1e9:.2f} GB", many_s <= 12 * few_s and peak < 1e9
    work = f"Planning, collecting and judging 1,000 cells x 1,000 steps, {many_s:.1f} s"
    yield work, f"100 cells, {few_s:.1f} s", "At most 12x; under 1 GB", measured, met


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.monotonic()
    outcome = work()
    return time.monotonic() - began, outcome


def _spec(out: Path, task: str) -> dict[str, Any]:
    spec = AttemptSpec.read(out / "attempts/baseline" / task / "1").spec
    return spec | {key: str(out / spec[key]) for key in ("weights", "batches")}


def _torchrun(out: Path) -> list[str]:
    python = json.loads((out / "jobs/1/job.json").read_text())["turns"][0]["python"]
    # Over loopback, with its bytecode kept, as the runner's ranks are.
    start = [
        *OFF_THE_NETWORK,
        "env",
        "-u",
        "PYTHONDONTWRITEBYTECODE",
        "GLOO_SOCKET_IFNAME=lo",
        python,
        "-m",
        "torch.distributed.run",
    ]
    return [*start, "--master-addr=127.0.0.1", "--nproc-per-node=2", str(PEERS / "train.py")]


if __name__ == "__main__":
    sys.exit(main())
