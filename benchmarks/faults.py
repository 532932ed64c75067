"""How many silent faults the judge catches, beside what a fixed tolerance on the loss would say."""

from __future__ import annotations

import argparse
import ast
import math
import sys
from pathlib import Path

import pandas as pd

from benchmarks.harness import INJECTOR, print_table, run_sweep
from runner.judge.verdict import CellVerdict

_PRECISIONS = ("fp32", "bf16")
_MUST_CATCH = {"fp32": 1.0, "bf16": 0.9}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/benchmark-faults"))
    parser.add_argument("--seed", type=int, default=100)
    options = parser.parse_args()

    faults = silent_faults()
    sweep = {
        "matrix": {"model": ["tiny-tied"], "zero_stage": [2, 3], "precision": _PRECISIONS, "grad_accum": [4]},
        "candidate": {"injected-faults": str(INJECTOR), "env": {"INJECTED_FAULT": faults}},
    }
    verdict = run_sweep(options.out, sweep, f"seed={options.seed}", "diagnose=false")
    metrics = pd.read_parquet(options.out / "metrics.parquet").query("measure == 'loss' and status == 'ok'")
    metrics = metrics.drop_duplicates(["stack", "task", "step"])  # the first attempt that ran through
    losses = metrics.pivot_table(index="step", columns=["stack", "task"], values="value", observed=True, dropna=False)

    rows, totals = [], {(rule, precision): 0 for precision in _PRECISIONS for rule in ("judge", "5%", "1%")}
    for number, fault in enumerate(faults, start=1):
        row = [fault.replace("_", " ")]
        for precision in _PRECISIONS:
            cells = [
                cell
                for cell in verdict.cells
                if cell.candidate.endswith(f"={fault}") and cell.axes["precision"] == precision
            ]
            # The least of the two stages, since a fault counts only if it is caught at both.
            moved = min(_moved(losses["baseline", cell.id], losses[f"candidate-{number}", cell.id]) for cell in cells)
            caught = {"judge": all(map(is_caught, cells)), "5%": moved > 0.05, "1%": moved > 0.01}
            row += [
                lead_signals(cells) if caught["judge"] else "**missed**",
                "NaN" if moved == math.inf else f"{moved:.2%}",
            ]
            row += ["caught" if caught[rule] else "-" for rule in ("5%", "1%")]
            for rule, hit in caught.items():
                totals[rule, precision] += hit
        rows.append(row)

    columns = [("judge", "{}: first signal"), (None, "Loss moved"), ("5%", "5% rule"), ("1%", "1% rule")]
    sums = [f"**{totals[rule, precision]}**" if rule else "" for precision in _PRECISIONS for rule, _ in columns]
    header = ["Fault", *(title.format(precision) for precision in _PRECISIONS for _, title in columns)]
    print_table(header, [*rows, [f"**Caught, of {len(faults)}**", *sums]])
    return int(any(totals["judge", precision] < share * len(faults) for precision, share in _MUST_CATCH.items()))


def silent_faults() -> list[str]:
    """Read as text, since only a stack can import them."""
    module = ast.parse((INJECTOR / "injected_faults" / "silent.py").read_text())
    return [node.name for node in module.body if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")]


def is_caught(cell: CellVerdict) -> bool:
    """A crash would be the injector's, and no credit to the judge."""
    return cell.outcome == "regression" and all(finding.signal not in ("crash", "hang") for finding in cell.findings)


def lead_signals(cells: list[CellVerdict]) -> str:
    return ", ".join(dict.fromkeys(cell.lead.signal for cell in cells if cell.lead))


def _moved(baseline: pd.Series[float], candidate: pd.Series[float]) -> float:
    return float((candidate / baseline - 1).abs().fillna(math.inf).max())


if __name__ == "__main__":
    sys.exit(main())
