"""How long `compare` takes on two long logs, as a multiple of the time in which pandas reads them.

Start-up is what `compare` takes on two short logs of the same form, in the same process, and is left out.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import print_table
from runner.cli.main import main as runner_main

_TARGET = 5.0
_SHORT_STEPS = 1000


def _write_state(frame: pd.DataFrame, path: Path) -> None:
    path.write_text(json.dumps({"log_history": frame.to_dict("records")}, indent=2))


def _write_lines(frame: pd.DataFrame, path: Path) -> None:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in frame.to_dict("records")))


def _write_csv(frame: pd.DataFrame, path: Path) -> None:
    frame.to_csv(path, index=False)


_FORMS: dict[str, tuple[Callable[[pd.DataFrame, Path], None], Callable[[Path], object]]] = {
    "metrics.jsonl": (_write_lines, functools.partial(pd.read_json, lines=True)),
    "trainer_state.json": (_write_state, pd.read_json),
    "metrics.csv": (_write_csv, pd.read_csv),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    rows = []
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        for name in _FORMS:
            reading, start_up, whole = _times(Path(folder), name, options.steps, options.rounds)
            ratios.append((whole - start_up) / reading)
            rows.append([name, f"{reading:.2f} s", f"{whole:.2f} s", f"{start_up:.2f} s", f"{ratios[-1]:.1f}"])
    print_table(["Form", "pandas reads both", "compare", "Its start-up", "Ratio"], rows)
    return int(max(ratios) >= _TARGET)


def _times(folder: Path, name: str, steps: int, rounds: int) -> list[float]:
    """The medians for pandas, for `compare` on short logs and for `compare` on long ones, which are timed in turn."""
    write, read = _FORMS[name]
    paths: dict[int, list[Path]] = {}
    for length in (_SHORT_STEPS, steps):
        paths[length] = [folder / f"{side}-{length}-{name}" for side in "ab"]
        for seed, path in enumerate(paths[length]):
            write(_curves(length, seed), path)
    work: list[Callable[[], object]] = [
        lambda: [read(path) for path in paths[steps]],
        lambda: _compare(folder, paths[_SHORT_STEPS]),
        lambda: _compare(folder, paths[steps]),
    ]
    times = [[_seconds(part) for part in work] for _ in range(rounds + 1)]
    return [statistics.median(of_a_part) for of_a_part in zip(*times[1:], strict=True)]


def _curves(length: int, seed: int) -> pd.DataFrame:
    """Runs on the same batches, which have parted a little."""
    steps = np.arange(1, length + 1)
    batches = np.random.default_rng(100).normal(size=(2, length))
    own = np.random.default_rng(seed).normal(size=(2, length)) * (steps > 100)
    loss = (2 + 8 * steps**-0.3) * np.exp(0.02 * batches[0] + 0.001 * own[0])
    return pd.DataFrame({"step": steps, "loss": loss, "grad_norm": np.exp(0.2 * batches[1] + 0.05 * own[1])})


def _compare(folder: Path, paths: list[Path]) -> None:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = runner_main(["compare", *map(str, paths), f"out={tempfile.mkdtemp(dir=folder)}"])
    if status != 0:
        raise SystemExit(printed.getvalue())


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


if __name__ == "__main__":
    sys.exit(main())
