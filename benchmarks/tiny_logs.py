"""How often `compare` alarms on the logs of healthy bf16 runs of the tiny models, which are noisier than large ones.

The runs of one seed differ only in how they round: by ZeRO stage, offload, accumulation, attention kernel, or the
order of the rows in a batch. Every two of them make a pair, which is compared at several lengths.
"""

from __future__ import annotations

import argparse
import itertools
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import pandas as pd

import runner
from benchmarks.harness import print_table, run_sweep
from benchmarks.log_pairs import outcome_of

_MODELS = ("tiny-llama", "tiny-tied", "tiny-moe")
_STEPS = 200
_CUTS = ((12, 1), (50, 1), (200, 1), (200, 10))  # the last step, and the interval of logging
_MOST_ALARMS = 0.01


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/benchmark-tiny-logs"))
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(200, 206)))
    parser.add_argument("--judge-only", action="store_true", help="read the stored runs and start nothing")
    options = parser.parse_args()

    counts: dict[tuple[int, int], Counter[str]] = {cut: Counter() for cut in _CUTS}
    for seed in options.seeds:
        out = options.out / f"seed-{seed}"
        if not options.judge_only:
            run_sweep(out, _sweep(seed), f"steps={_STEPS}", "confirm=false", "diagnose=false")
        for pair, (last_step, interval) in itertools.product(itertools.combinations(_logs(out), 2), _CUTS):
            first, second = (log[(log.index <= last_step) & (log.index % interval == 0)] for log in pair)
            outcome, why = outcome_of(first, second)
            counts[last_step, interval][outcome] += 1
            if outcome != "pass":
                print(f"seed {seed}, {last_step} steps: {why}")
    rows = [[*cut, found.total(), found["regression"], found["incomplete"]] for cut, found in counts.items()]
    print_table(["Steps", "Logged every", "Pairs", "Blocked", "Undecided"], rows)
    total = sum(counts.values(), Counter[str]())
    return int(total.total() - total["pass"] > _MOST_ALARMS * total.total())


def _sweep(seed: int) -> dict[str, Any]:
    strategies = {
        "zero_stage": [1, 2, 3, 3],
        "offload": ["none", "optimizer", "none", "optimizer"],
        "grad_accum": [1, 2, 4, 1],
        "attention": ["sdpa", "eager", "sdpa", "eager"],
    }
    matrix = {"model": [_MODELS[seed % len(_MODELS)]], "precision": ["bf16"]}
    return {"seed": seed, "procs_per_node": 1 + seed % 2, "matrix": matrix, "paired": [strategies]}


def _logs(out: Path) -> list[pd.DataFrame]:
    """Those of the cells, and of plain PyTorch, except for its repeat in higher precision."""
    metrics = runner.load(out).metrics
    metrics = metrics[(metrics["status"] == "ok") & ~metrics["task"].str.endswith("repeat4")]
    metrics = metrics[metrics["measure"].isin(["loss", "measured_grad_norm", "eval_loss"])]
    logs = []
    for _, of_a_run in metrics.groupby(["task", "attempt"], observed=True):
        log = of_a_run.pivot_table(index="step", columns="measure", values="value", observed=True)
        logs.append(log.rename(columns={"measured_grad_norm": "grad_norm"}))
    return logs


if __name__ == "__main__":
    sys.exit(main())
