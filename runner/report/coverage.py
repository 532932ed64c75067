"""What a covering sweep planned to cover, and how much of that its cells really tested."""

from __future__ import annotations

import itertools

from runner.judge.verdict import CellVerdict, Verdict
from runner.prose import count, listing
from runner.report import wording
from runner.store.manifest import Manifest

_NAMED = 3
_MAIN_AXES = ("model", "zero_stage", "offload", "nodes", "precision", "grad_accum", "driver", "scenario")


def sentences(manifest: Manifest, cells: list[CellVerdict]) -> list[str]:
    if manifest.plan.coverage is None:
        return []
    varied = wording.varied(cells)

    def pairs(some: list[CellVerdict]) -> set[str]:
        return {
            f"{one}={cell.axes[one]} with {other}={cell.axes[other]}"
            for cell in some
            for one, other in itertools.combinations(varied, 2)
        }

    untested = sorted(pairs(cells) - pairs([cell for cell in cells if _ran_through(cell)]))
    if not untested:
        return [manifest.plan.coverage]
    named = "; ".join(untested[:_NAMED]) + ("; and others" if len(untested) > _NAMED else "")
    return [
        manifest.plan.coverage,
        f"Only in cells that did not run through: {count(len(untested), 'pair')} ({named}).",
    ]


def not_covered(manifest: Manifest, verdict: Verdict) -> list[str]:
    """What a reader might take the verdict to include, and it does not."""
    plan, said = manifest.plan, []
    for outcome, words in (("incomplete", "gave no answer"), ("skipped", "could not run here")):
        if ids := {cell.id for cell in verdict.cells if cell.outcome == outcome}:
            said.append(f"{count(len(ids), 'cell')} {words}.")
    if verdict.skipped:
        said.append(f"The plan left out {count(len(verdict.skipped), 'combination')} that cannot work.")
    if plan.command:
        return [*said, "Nothing but what the job logs: no single tensor, no speed, and no run of plain PyTorch."]
    if len(manifest.stacks) == 1:
        said.append("No other stack: this one was held only to plain PyTorch.")
    simulated = manifest.asked.get("launcher") == "local"
    if plan.device == "cpu" or simulated:
        where = ["GPUs"] * (plan.device == "cpu") + ["a real network between nodes"] * simulated
        said.append(f"Not run on {listing(where, 'or')}.")
    if not plan.timed:
        said.append("Speed was not judged; timing.enabled=true does that.")
    elif untimed := {cell.id for cell in verdict.cells if len(cell.stacks) > 1 and not cell.ratios}:
        said.append(f"Speed was not judged in {count(len(untimed), 'cell')}.")
    ran = [cell for cell in verdict.cells if _ran_through(cell)]
    values = {name: {cell.axes[name] for cell in ran} for name in _MAIN_AXES}
    if fixed := [f"{name}={next(iter(own))}" for name, own in values.items() if len(own) == 1]:
        said.append(f"Nothing but {listing(fixed)}, for {plan.steps} steps.")
    return said + [
        one
        for candidate in manifest.candidates[:1]
        for one in sentences(manifest, wording.cells_of(verdict, candidate))[1:]
    ]


def _ran_through(cell: CellVerdict) -> bool:
    return cell.outcome != "incomplete" and list(cell.stacks.values())[-1].status == "ok"
