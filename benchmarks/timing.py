"""How often timing catches a slowdown, and how often it alarms on a stack against itself.

Each trial is one command, with the default settings, on one cell. The trials begin from copies of one run folder in
which that cell has been trained. As many run at once as there are cores for, each held to its own.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import multiprocessing
import os
import random
import shutil
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import INJECTOR, print_table, run
from runner.judge.verdict import BLOCKING, CellVerdict

_CELL = (
    "matrix.zero_stage=2",
    "steps=6",
    "global_batch=4",
    "timing.enabled=true",
    f"baseline.injected-faults={INJECTOR}",
)
_SLOWER = "candidate.env.INJECTED_FAULT=ten_percent_slower"
_SAME = "candidate.env.UNUSED=1"


class _Kind(NamedTuple):
    title: str
    candidate: str
    interleaved: bool = True
    beside_load: bool = False


_KINDS = {
    "slower": _Kind("10% slower", _SLOWER),
    "slower-whole": _Kind("10% slower, with whole runs in turn", _SLOWER, interleaved=False),
    "same": _Kind("The same stack", _SAME),
    "loaded": _Kind("The same stack, beside bursts of load", _SAME, beside_load=True),
    "slower-loaded": _Kind("10% slower, beside bursts of load", _SLOWER, beside_load=True),
    "slower-loaded-whole": _Kind("That, with whole runs in turn", _SLOWER, interleaved=False, beside_load=True),
}
_CLEARED_SHARE = 0.9


class _Trial(NamedTuple):
    cell: CellVerdict
    seconds: float


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(_KINDS), help=f"some of {', '.join(_KINDS)}")
    parser.add_argument("--out", type=Path, default=Path("results/benchmark-timing"))
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_args()

    rows, met = [], True
    for name in options.kinds:
        kind = _KINDS[name]
        trials = _trials(kind, options.out / f"ranks-{options.ranks}" / name, options.ranks, options.trials)
        counts = Counter("alarm" if trial.cell.outcome in BLOCKING else trial.cell.outcome for trial in trials)
        ratios = [trial.cell.ratios[0] for trial in trials]
        spread = f"{min(one.ratio for one in ratios):.3f} to {max(one.ratio for one in ratios):.3f}"
        pairs = f"{statistics.median(one.pairs for one in ratios):g}"
        seconds = f"{statistics.fmean(trial.seconds for trial in trials):.0f}"
        outcomes = [counts[outcome] for outcome in ("alarm", "pass", "incomplete")]
        rows.append([kind.title, len(trials), *outcomes, spread, pairs, seconds])
        if kind.candidate == _SAME:
            met &= not counts["alarm"] and counts["pass"] >= _CLEARED_SHARE * len(trials)
        elif kind.interleaved:
            met &= counts["alarm"] == len(trials)
    header = ["Candidate", "Trials", "Regression", "Pass", "Too noisy", "Ratios", "Median pairs", "Mean seconds"]
    print_table(header, rows)
    return int(not met)


def _trials(kind: _Kind, out: Path, ranks: int, count: int) -> list[_Trial]:
    shutil.rmtree(out, ignore_errors=True)
    arguments = (*_CELL, kind.candidate, f"procs_per_node={ranks}", f"timing.interleave={kind.interleaved}")
    run(out / "trained", *arguments, "timing.repeats=3")
    folders = [out / str(number) for number in range(1, count + 1)]
    with _bursts() if kind.beside_load else contextlib.nullcontext(), _on_their_own_cores(ranks) as pool:
        return list(pool.map(functools.partial(_trial, out / "trained", arguments), folders))


def _trial(trained: Path, arguments: Sequence[str], own: Path) -> _Trial:
    shutil.copytree(trained, own, ignore=shutil.ignore_patterns("timed.*", "jobs"))
    began = time.monotonic()
    (cell,) = run(own, *arguments).cells
    seconds = time.monotonic() - began
    print(f"{own}: {cell.outcome}, {cell.ratios[0]} in {cell.ratios[0].pairs} pairs and {seconds:.0f} s", flush=True)
    return _Trial(cell, seconds)


def _on_their_own_cores(ranks: int) -> ThreadPoolExecutor:
    """A process inherits the cores of the thread that starts it."""
    cores = sorted(os.sched_getaffinity(0))
    shares = [cores[at : at + ranks] for at in range(0, len(cores) - ranks + 1, ranks)]
    return ThreadPoolExecutor(len(shares), initializer=lambda: os.sched_setaffinity(0, shares.pop()))


@contextlib.contextmanager
def _bursts() -> Iterator[None]:
    loaders = [multiprocessing.Process(target=_load, daemon=True) for _ in range(multiprocessing.cpu_count())]
    for loader in loaders:
        loader.start()
    try:
        yield
    finally:
        for loader in loaders:
            loader.kill()


def _load() -> None:
    """Every core at once, for 0.2 to 1 s, with 0.5 to 3 s in between."""
    chance = random.Random(0)
    while True:
        time.sleep(chance.uniform(0.5, 3))
        until = time.monotonic() + chance.uniform(0.2, 1)
        while time.monotonic() < until:
            pass


if __name__ == "__main__":
    sys.exit(main())
