"""Every model type of the default stack, shrunk, for each task at ZeRO stage 3.

It prints how many reach a verdict, and why each of the others does not. Each failure must be a known issue, and must
show in a plain script too.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks.harness import print_table, run
from runner.judge.verdict import CellVerdict
from runner.plan import request
from runner.protocol.input_facts import read_facts
from runner.protocol.model_tasks import TASKS
from runner.stacks import prepare, specs
from runner.store.folder import RunFolder, batches_folder, weights_folder

_SETTINGS = (
    "matrix.model=tiny:all",
    "matrix.zero_stage=3",
    "steps=4",
    "global_batch=4",
    "confirm=false",
    "diagnose=false",
)
_PLAIN_SCRIPT = Path(__file__).with_name("plain_zero3.py")
_VERDICTS = ("pass", "fail")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"of {', '.join(TASKS)}; all of them by default")
    parser.add_argument("--out", type=Path, default=Path("results/models"))
    options = parser.parse_args()

    shares = []
    without_a_verdict = []
    failures = []
    for task in options.tasks or TASKS:
        cells = run(options.out / task, *_SETTINGS, f"matrix.task={task}").cells
        shares.append(_share(task, cells))
        without_a_verdict += [
            [task, cell.axes["model"], cell.reason.rpartition("cannot be prepared: ")[2]]
            for cell in cells
            if cell.outcome not in _VERDICTS
        ]
        failures += _failures(RunFolder(options.out / task), [cell for cell in cells if cell.outcome == "fail"])

    print_table(["Task", "Model", "Why it has no verdict"], without_a_verdict)
    print()
    print_table(["Task", "Model", "Known issue", "The plain script"], failures)
    print()
    print_table(["Task", "Types", "Pass", "Fail", "With a verdict", "Target", "Met"], shares)
    unexplained = [row for row in failures if None in row]
    print(f"\n{len(unexplained)} of {len(failures)} failures are no known issue, or do not show in the plain script.")
    return int(bool(unexplained) or any(row[-1] == "no" for row in shares))


def _share(task: str, cells: list[CellVerdict]) -> list[object]:
    outcomes = Counter(cell.outcome for cell in cells)
    share = (outcomes["pass"] + outcomes["fail"]) / len(cells)
    target = 0.9 if task == "causal_lm" else 0.8
    met = "yes" if share >= target else "no"
    return [task, len(cells), outcomes["pass"], outcomes["fail"], f"{share:.0%}", f"{target:.0%}", met]


def _failures(folder: RunFolder, failed: list[CellVerdict]) -> list[list[object]]:
    """A row for each, with None where no known issue covers it or the plain script finds no fault."""
    planned = {cell.id: cell for cell in folder.manifest().plan.cells}
    cases = []
    for verdict in failed:
        cell = planned[verdict.id]
        weights = folder.path / weights_folder(cell.model, cell.task)
        cases.append(
            f"{read_facts(weights)['auto_class']}:{weights}:{folder.path / batches_folder(cell)}/rows.safetensors"
        )
    printed = subprocess.run([_stack_python(), _PLAIN_SCRIPT, *cases], stdout=subprocess.PIPE, text=True, check=True)
    faults = [json.loads(line)["fault"] for line in printed.stdout.splitlines() if line.startswith("{")]
    return [
        [verdict.axes["task"], verdict.axes["model"], _known_issue(verdict), fault]
        for verdict, fault in zip(failed, faults, strict=True)
    ]


def _known_issue(cell: CellVerdict) -> str | None:
    if all(finding.explanations for finding in cell.findings):
        return cell.findings[0].explanations[0].title
    return None


def _stack_python() -> Path:
    asked = request.read([], needs_cells=False)
    return prepare.from_pins(specs.read(asked.sides), asked.default_pins, False, print)[0].environment.python


if __name__ == "__main__":
    sys.exit(main())
