"""How `compare` judges the loss of real multi-GPU runs: every version of Megatron-LM's recorded golden values.

It takes the git folder of a clone of https://github.com/NVIDIA/Megatron-LM. Two recordings of one test case make a
pair. Nobody has labelled them, so they are sorted by how their curves begin and end. The test cases fall into two
halves by a checksum of their names.
"""

from __future__ import annotations

import argparse
import itertools
import random
import re
import subprocess
import sys
import tempfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import print_table
from benchmarks.log_pairs import outcome_of
from runner.logs import LogError, discovery

_CASES = "tests/functional_tests/test_cases"
_FEWEST_POINTS = 10
_LONG_STEPS = 1000
_MOST_PAIRS = 300  # of one kind, in one half
_SHORT = "Short, within 0.02% throughout"
_SAME_START = "Long, one start, ending within 0.3%"
_OTHER_START = "Long, different starts, ending within 0.3%"
_APART = "Long, ending over 1.5% apart"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("git_folder", type=Path)
    options = parser.parse_args()

    pairs = defaultdict(list)
    for case, curves in _recordings(options.git_folder).items():
        for first, second in itertools.combinations(curves, 2):
            both = pd.concat([first, second], axis=1, join="inner", keys=["first", "second"])
            if len(both) >= _FEWEST_POINTS and (kind := _kind(both)):
                pairs[kind, 1 + zlib.crc32(case.encode()) % 2].append(both)
    rows = []
    for kind, half in itertools.product((_SHORT, _SAME_START, _OTHER_START, _APART), (1, 2)):
        chosen = random.Random(0).sample(pairs[kind, half], min(_MOST_PAIRS, len(pairs[kind, half])))
        as_recorded = Counter(_outcome(both["first"], both["second"]) for both in chosen)
        with_a_bias = Counter(_outcome(both["first"], _biased(both["second"])) for both in chosen if kind != _APART)
        caught = with_a_bias["regression"] if with_a_bias else "-"
        rows.append([kind, half, len(chosen), as_recorded["regression"], as_recorded["incomplete"], caught])
    print_table(["Pairs", "Half", "Number", "Blocked", "Undecided", "Blocked with a bias added"], rows)
    return 0


def _recordings(git_folder: Path) -> dict[str, list[pd.Series[float]]]:
    """By test case, its distinct loss curves, the oldest first."""
    curves: dict[str, dict[bytes, pd.Series[float]]] = defaultdict(dict)
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "golden_values.json")
        for path, blob in _versions(git_folder):
            copy.write_bytes(_git(git_folder, "cat-file", "blob", blob))
            try:
                loss = discovery.read(str(copy)).curves["loss"]
            except LogError:  # such as a test of inference
                continue
            case = re.sub(r"_gb200|_gb300|_sm", "", Path(path).parent.name)  # the same job on other hardware
            series = pd.Series(loss.points())
            if np.isfinite(series).all() and (series > 0).all():
                curves[case].setdefault(series.to_numpy().tobytes(), series)
    return {case: list(distinct.values()) for case, distinct in curves.items()}


def _versions(git_folder: Path) -> Iterator[tuple[str, str]]:
    changes = _git(git_folder, "log", "--reverse", "--raw", "--no-abbrev", "--no-renames", "--format=", "--", _CASES)
    fields = [line.split() for line in changes.decode().splitlines() if "golden_values" in line]
    yield from dict.fromkeys((path, blob) for _, _, _, blob, status, path in fields if status != "D")


def _git(git_folder: Path, *arguments: str) -> bytes:
    return subprocess.check_output(["git", "--git-dir", str(git_folder), *arguments])


def _kind(both: pd.DataFrame) -> str | None:
    apart = (both["second"] / both["first"] - 1).abs()
    if apart.max() == 0:
        return None
    if both.index[-1] <= _LONG_STEPS:
        return _SHORT if apart.max() < 2e-4 else None
    last_tenth = both.tail(len(both) // 10).mean()
    at_the_end = abs(last_tenth["second"] / last_tenth["first"] - 1)
    if at_the_end < 0.003:
        return _SAME_START if apart.iloc[0] < 5e-4 else _OTHER_START
    return _APART if at_the_end > 0.015 else None


def _biased(losses: pd.Series[float]) -> pd.Series[float]:
    """0.2% higher from the first step for a short run, and 1.5% higher from step 200 for a long one."""
    if losses.index[-1] <= _LONG_STEPS:
        return (losses * 1.002).round(5)
    return losses.where(losses.index < 200, losses * 1.015).round(5)


def _outcome(baseline: pd.Series[float], candidate: pd.Series[float]) -> str:
    return outcome_of(baseline.to_frame("loss"), candidate.to_frame("loss"))[0]


if __name__ == "__main__":
    sys.exit(main())
