"""How often the judge alarms on healthy training, and how near it comes.

Each cell runs on two torch releases. Each of the two runs is one comparison with a reference; the references are
also compared with each other.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.harness import print_table, run_sweep
from runner.judge.assess import Assessor
from runner.judge.references import References
from runner.store.collect import Collector
from runner.store.folder import RunFolder

# Left out, since the default stack really is wrong there: it takes an optimizer step at start-up.
_NOT_HEALTHY = [{"zero_stage": 0, "precision": "bf16"}]
_STRATEGIES = {
    "zero_stage": [0, 1, 1, 2, 2, 3, 3, 3],
    "offload": ["none", "none", "optimizer", "none", "optimizer", "none", "optimizer", "all"],
}
_SHAPES = [(1, 2), (1, 1), (1, 2), (2, 2), (1, 2), (1, 3)]  # nodes, and ranks on each


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/benchmark-healthy"))
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(100, 109)))
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--other-torch", default="2.14.1")
    parser.add_argument("--judge-only", action="store_true", help="read the stored runs and start nothing")
    options = parser.parse_args()

    rows: list[dict[str, Any]] = []
    unhealthy = []
    for seed in options.seeds:
        out = options.out / f"seed-{seed}"
        if not options.judge_only:
            verdict = run_sweep(out, _sweep(seed), f"candidate.torch={options.other_torch}", f"steps={options.steps}")
            unhealthy += [f"seed {seed}, {one.id}: {one.outcome}" for one in verdict.cells if one.outcome != "pass"]
        rows += _margins(out)

    margins = pd.DataFrame(rows)
    worst = margins.pivot_table(index="measure", columns="precision", values="excess", aggfunc="max").round(2)
    print_table(["Most of its band that a healthy run used", *worst.columns], worst.reset_index().to_numpy().tolist())
    by_comparison = margins.groupby(["kind", "comparison"])["excess"].max()
    for kind, excess in by_comparison.groupby("kind"):
        print(f"{len(excess)} comparisons of {kind}: {(excess > 1).sum()} alarms")
    print("\n".join(unhealthy) or "Every cell passed.")
    return int(bool(unhealthy) or (by_comparison > 1).any())


def _sweep(seed: int) -> dict[str, Any]:
    nodes, procs = _SHAPES[seed % len(_SHAPES)]
    attention = ["eager", "sdpa"] if seed % 2 else ["sdpa", "eager"]
    return {
        "seed": seed,
        "procs_per_node": procs,
        "matrix": {
            "model": ["tiny-tied" if seed % 4 > 1 else "tiny-llama"],
            "nodes": nodes,
            "precision": ["fp32", "bf16"],
        },
        "paired": [_STRATEGIES, {"grad_accum": [1, 4 if nodes == 1 else 2], "attention": attention}],
        "exclude": _NOT_HEALTHY,
    }


def _margins(out: Path) -> Iterator[dict[str, Any]]:
    run = RunFolder(out)
    manifest, evidence = run.manifest(), Collector(run).evidence()
    stacks = [stack.name for stack in manifest.stacks]
    assessor = Assessor(References(evidence, stacks), manifest.plan.steps, {})
    for cell in manifest.plan.cells:
        own = [assessor.of_cell(cell, attempt) for stack in stacks for attempt in evidence.of(stack, cell.id)[:1]]
        theirs, ours = (assessor.references.reference(stack, own[0].reference_key) for stack in stacks)
        between = [assessor.of_reference(cell, own[0].reference_key, ours, theirs)] if ours and theirs else []
        for kind, assessments in (("a cell with its reference", own), ("two references", between)):
            for assessment in assessments:
                for measure, deviation in assessment.deviations.items():
                    yield {
                        "kind": kind,
                        "comparison": f"{out.name}/{assessment.attempt.folder}",
                        "precision": cell.axes["precision"],
                        "measure": measure.partition(".")[0],
                        "excess": deviation.excess.max(),
                    }


if __name__ == "__main__":
    sys.exit(main())
