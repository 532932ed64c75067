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

from benchmarks.harness import INJECTOR, print_table, run
from runner.judge.verdict import BLOCKING, CellVerdict

_CELL = (
    "matrix.zero_stage=2",
    "steps=6",
    "global_batch=4",
    "timing.enabled=true",
    f"baseline.injected-faults={INJECTOR}",
)
_KINDS = {
    "slower": ("10% slower", "candidate.env.INJECTED_FAULT=ten_percent_slower"),
    "same": ("Against itself", "candidate.env.UNUSED=1"),
    "loaded": ("Against itself, beside bursts of load", "candidate.env.UNUSED=1"),
}
_CAUGHT_SHARE = 0.9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(_KINDS), help=f"some of {', '.join(_KINDS)}")
    parser.add_argument("--out", type=Path, default=Path("results/benchmark-timing"))
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--repeats", default="null", help="the most pairs in a trial, in place of the default")
    options = parser.parse_args()

    rows, met = [], True
    for kind in options.kinds:
        title, candidate = _KINDS[kind]
        out, arguments = options.out / f"ranks-{options.ranks}", (*_CELL, candidate, f"procs_per_node={options.ranks}")
        run(trained := out / f"trained-{candidate.rpartition('=')[2]}", *arguments, "timing.repeats=3")
        arguments = (*arguments, f"timing.repeats={options.repeats}")
        folders = [out / f"{kind}-{number}" for number in range(1, options.trials + 1)]
        with _bursts() if kind == "loaded" else contextlib.nullcontext(), _on_their_own_cores(options.ranks) as pool:
            cells = list(pool.map(functools.partial(_trial, trained, arguments), folders))
        counts = Counter("alarm" if cell.outcome in BLOCKING else cell.outcome for cell in cells)
        ratios = [cell.ratios[0] for cell in cells]
        spread = f"{min(one.ratio for one in ratios):.3f} to {max(one.ratio for one in ratios):.3f}"
        pairs = statistics.median(one.pairs for one in ratios)
        rows.append([title, len(cells), counts["alarm"], counts["pass"], counts["incomplete"], spread, f"{pairs:g}"])
        met &= counts["alarm"] >= _CAUGHT_SHARE * len(cells) if kind == "slower" else not counts["alarm"]
    print_table(["Candidate", "Trials", "Regression", "Pass", "Too noisy", "Ratios", "Median pairs"], rows)
    return int(not met)


def _trial(trained: Path, arguments: Sequence[str], own: Path) -> CellVerdict:
    if not own.exists():
        shutil.copytree(trained, own, ignore=shutil.ignore_patterns("timed.*", "jobs"))
    (cell,) = run(own, *arguments).cells
    print(f"{own.name}: {cell.outcome}, {cell.ratios[0]} in {cell.ratios[0].pairs} pairs", flush=True)
    return cell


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
