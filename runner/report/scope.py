"""What a verdict rests on, and what a reader might take it to include and it does not."""

from __future__ import annotations

from collections.abc import Iterator

from runner.formatting import count, listing
from runner.judge.verdict import CellVerdict, UncheckedIssue, Untested, Verdict
from runner.report import coverage, rerun_commands, wording
from runner.store.attempt import Evidence
from runner.store.manifest import Manifest, Stack

_NAMED = 5
_MAIN_AXES = ("model", "zero_stage", "offload", "nodes", "precision", "grad_accum", "driver", "scenario")


def sentence(manifest: Manifest, evidence: Evidence) -> str:
    """Which cells, on what hardware, and how closely they were watched."""
    plan = manifest.plan
    if plan.command and not plan.command.run:
        return "Scope: two logs, on the loss and gradient norm that they hold. Logs only, with no probes."
    cells = f"the {manifest.sweep} sweep" if manifest.sweep else "the cells that were named, with no sweep"
    if plan.command:
        cells = f"your command over the {manifest.sweep} sweep" if manifest.sweep else "your command"
    hardware = sorted({evidence.stack_facts(stack.name).get("hardware", "") for stack in manifest.stacks} - {""})
    device = "the CPU" if plan.device == "cpu" else "GPUs"
    if hardware:
        device += f" ({listing(hardware)})"
    if plan.ranks_per_gpu > 1:
        device += f", up to {plan.ranks_per_gpu} ranks on each"
    return f"Scope: {cells}, on {device}, {'on its logs only' if plan.command else _probes(manifest, evidence)}."


def untested(verdict: Verdict, candidate: Stack) -> list[Untested]:
    """Those that hold the verdict up."""
    return [gap for gap in verdict.untested if gap.candidate == candidate.label and not gap.waiver]


def how_to_waive(gaps: list[Untested]) -> str:
    return (
        "The run cannot qualify without these. To accept one, add a waiver with "
        f"symptom: {{signal: untested, names: ['{gaps[0].name}']}}"
    )


def unchecked_issues(manifest: Manifest, verdict: Verdict, candidate: Stack) -> list[tuple[str, str]]:
    """Each as a sentence, with the command that tests it."""
    own: list[UncheckedIssue] = [issue for issue in verdict.unchecked_issues if issue.candidate == candidate.label]
    return [
        (wording.described(issue.explanation), rerun_commands.of_axes(manifest, candidate, issue.cell)) for issue in own
    ]


def not_covered(manifest: Manifest, verdict: Verdict) -> list[str]:
    said = [*_of_cells(verdict), *_of_what_was_named(manifest, verdict)]
    if manifest.plan.ranks_per_gpu > 1:
        said.append(
            "Ranks that shared a GPU used neither NVLink nor NCCL's shared memory, and their times mean nothing."
        )
    if manifest.plan.command:
        return [*said, "Nothing but what the job logs: no single tensor, no speed, and no run of plain PyTorch."]
    return [*said, *_of_the_settings(manifest, verdict)]


def _probes(manifest: Manifest, evidence: Evidence) -> str:
    attempts = [
        attempt
        for stack in manifest.candidates
        for cell in manifest.plan.cells
        for attempt in evidence.of(stack.name, cell.id)
        if attempt.status == "ok" and attempt.failed_probes
    ]
    if not attempts:
        return "with full probes"
    failed = sorted({probe for attempt in attempts for probe in attempt.failed_probes})
    cells = count(len({attempt.task for attempt in attempts}), "cell")
    return f"with full probes, except for {listing(failed)} in {cells}"


def _of_cells(verdict: Verdict) -> Iterator[str]:
    kinds: dict[str, list[CellVerdict]] = {
        "gave no answer": [cell for cell in verdict.cells if cell.outcome == "incomplete"],
        "could not run here": [cell for cell in verdict.cells if cell.outcome == "skipped"],
        "crashed on both stacks": [cell for cell in verdict.cells if cell.outcome == "preexisting" and not cell.tested],
    }
    for words, cells in kinds.items():
        if cells:
            yield f"{count(len({cell.id for cell in cells}), 'cell')} {words}."
    if verdict.skipped:
        yield f"The plan left out {count(len(verdict.skipped), 'combination')} that cannot work; report.md says why."


def _of_what_was_named(manifest: Manifest, verdict: Verdict) -> Iterator[str]:
    for name, waiver in dict.fromkeys((gap.name, gap.waiver) for gap in verdict.untested if gap.waiver):
        yield f"{name} was not tested, which the waiver '{waiver}' accepts."
    for file, values in manifest.plan.overridden.items():
        yield f"{file} as it was saved: no cell has its {listing(values)}."
    said_already = {gap.name for gap in verdict.untested}
    unused = sorted({name for names in verdict.unused_changes.values() for name in names} - said_already)
    if unused:
        more = [f"{len(unused) - _NAMED} more"] if len(unused) > _NAMED else []
        yield f"Changed, and used by no cell: {listing([*unused[:_NAMED], *more])}."


def _of_the_settings(manifest: Manifest, verdict: Verdict) -> Iterator[str]:
    plan = manifest.plan
    if len(manifest.stacks) == 1:
        yield "No other stack: this one was held only to plain PyTorch."
    lacking = ["GPUs"] if plan.device == "cpu" else []
    if manifest.asked.get("launcher") == "local":
        lacking.append("a real network between nodes")
    if lacking:
        yield f"Not run on {listing(lacking, 'or')}."
    if not plan.timed:
        yield "Speed was not judged; timing.enabled=true does that."
    elif untimed := {cell.id for cell in verdict.cells if len(cell.stacks) > 1 and not cell.ratios}:
        yield f"Speed was not judged in {count(len(untimed), 'cell')}."
    ran = [cell for cell in verdict.cells if coverage.ran_through(cell)]
    values = {name: {cell.axes[name] for cell in ran} for name in _MAIN_AXES}
    if fixed := [f"{name}={next(iter(own))}" for name, own in values.items() if len(own) == 1]:
        yield f"Nothing but {listing(fixed)}, for {plan.steps} steps."
    yield from coverage.sentences(manifest, wording.cells_of(verdict, manifest.candidates[0]))[1:]
