"""Says what a verdict is based on, and what it does not cover that a reader might assume it does."""

from __future__ import annotations

from collections.abc import Iterator

from runner.formatting import count, listing
from runner.judge.logs.costs import COSTS
from runner.judge.verdict import CellVerdict, Untested, Verdict
from runner.plan import log_plan
from runner.plan.axes import SHRUNK
from runner.protocol.messages import NO_RACE_PROVOKED
from runner.report import coverage, logged_series, rerun_commands, wording
from runner.store.attempt import Evidence
from runner.store.manifest import Manifest, Stack

_MAX_PACKAGES_NAMED = 5
_LOGGED_SERIES = {
    "loss": "loss",
    "grad_norm": "gradient norm",
    "eval_loss": "evaluation loss",
    "lr": "learning rate",
    "step_time": "speed",
    "memory": "memory",
}
_MAIN_AXES = ("model", "zero_stage", "offload", "nodes", "precision", "grad_accum", "driver", "scenario")


def sentence(manifest: Manifest, evidence: Evidence, cells: list[CellVerdict]) -> str:
    """Says in one sentence which cells ran, on what hardware, and with which probes."""
    plan = manifest.plan
    if plan.logs:
        return f"Scope: two logs, on {_curves_in_both_logs(manifest, evidence)}. Logs only, with no probes."
    probes = _describe_probes_of_a_command(cells) if plan.command else _describe_probes(manifest, evidence)
    return f"Scope: {_describe_cells(manifest)}, on {_describe_hardware(manifest, evidence)}, {probes}."


def untested(verdict: Verdict, candidate: Stack) -> list[Untested]:
    """Lists what was named and not tested, and has no waiver. Each keeps the candidate from qualifying."""
    return [gap for gap in verdict.untested if gap.candidate == candidate.label and not gap.waiver]


def how_to_waive(gaps: list[Untested]) -> str:
    """Tells the user how to accept untested things, with the first as the example."""
    return (
        "The run cannot qualify without these. To accept one, add a waiver with "
        f"symptom: {{signal: untested, names: ['{gaps[0].name}']}}"
    )


def unchecked_issues(manifest: Manifest, verdict: Verdict, candidate: Stack) -> list[tuple[str, str]]:
    """Lists the candidate's known issues that no cell covers, each as a sentence and a command that tests it."""
    return [
        (wording.describe_issue(issue.explanation), rerun_commands.for_axes(manifest, candidate, issue.cell))
        for issue in verdict.unchecked_issues
        if issue.candidate == candidate.label
    ]


def not_covered(manifest: Manifest, verdict: Verdict) -> list[str]:
    """Lists the sentences of the report's section on what was not covered."""
    sentences = [*_gaps_in_cells(verdict), *_gaps_in_requests(manifest, verdict)]
    if manifest.plan.ranks_per_gpu > 1:
        sentences.append(
            "Ranks that shared a GPU used neither NVLink nor NCCL's shared memory, and their times mean nothing."
        )
    if manifest.plan.on_gpus and not any(map(_provoked_races, verdict.cells)):
        sentences.append(
            "No race between a GPU's streams. Those need a cell that overlaps communication, with run_as=production."
        )
    if manifest.plan.is_built_in:
        sentences += _gaps_in_settings(manifest, verdict)
        return sentences
    with_logs_only = [cell for cell in verdict.cells if not cell.ran]
    if len(with_logs_only) < len(verdict.cells):
        sentences += _gaps_of_a_command(manifest)
    if with_logs_only:
        sentences += logged_series.what_a_pass_would_miss(with_logs_only)
        sentences += logged_series.costs_not_judged(with_logs_only)
        where = "" if with_logs_only == verdict.cells else ", in the cells without probes"
        sentences.append(f"Nothing but what the job logs{where}: no single tensor, and no run of plain PyTorch.")
    return sentences


def _curves_in_both_logs(manifest: Manifest, evidence: Evidence) -> str:
    attempts = [attempt for stack in manifest.stacks for attempt in evidence.of(stack.name, log_plan.CELL_ID)]
    logged = [{_what_it_is(name) for name in attempt.traces} for attempt in attempts]
    shared = [title for title in dict.fromkeys(_LOGGED_SERIES.values()) if all(title in titles for titles in logged)]
    return f"their {listing(shared)}" if shared else "no curve"


def _what_it_is(measure: str) -> str | None:
    return _LOGGED_SERIES.get(COSTS[measure].signal if measure in COSTS else measure.partition(".")[0])


def _describe_cells(manifest: Manifest) -> str:
    if manifest.plan.command:
        return f"your command over the {manifest.sweep} sweep" if manifest.sweep else "your command"
    return f"the {manifest.sweep} sweep" if manifest.sweep else "the cells that were named, with no sweep"


def _describe_hardware(manifest: Manifest, evidence: Evidence) -> str:
    text = "GPUs" if manifest.plan.on_gpus else "the CPU"
    names = {evidence.stack_facts(stack.name).get("hardware", "") for stack in manifest.stacks}
    names.discard("")
    if names:
        text += f" ({listing(sorted(names))})"
    if manifest.plan.ranks_per_gpu > 1:
        text += f", up to {manifest.plan.ranks_per_gpu} ranks on each"
    return text


def _describe_probes(manifest: Manifest, evidence: Evidence) -> str:
    failed_probes: set[str] = set()
    affected_cells = set()
    for stack in manifest.candidates:
        for cell in manifest.plan.cells:
            for attempt in evidence.of(stack.name, cell.id):
                if attempt.status == "ok" and attempt.failed_probes:
                    failed_probes.update(attempt.failed_probes)
                    affected_cells.add(attempt.task)
    if not failed_probes:
        return "with full probes"
    return f"with full probes, except for {listing(sorted(failed_probes))} in {count(len(affected_cells), 'cell')}"


def _describe_probes_of_a_command(cells: list[CellVerdict]) -> str:
    ran = list(dict.fromkeys(cell.ran for cell in cells if cell.ran))
    if not ran:
        return "on its logs only"
    unprobed = {cell.id for cell in cells if not cell.ran and cell.tested}
    text = f"with probes, but on its logs only in {count(len(unprobed), 'cell')}" if unprobed else "with probes"
    return f"{text}. It ran {ran[0]}" if len(ran) == 1 else text


def _gaps_of_a_command(manifest: Manifest) -> Iterator[str]:
    yield "No run of plain PyTorch, so no fault that the baseline has too."
    if not manifest.plan.timed:
        yield "No change of speed or memory but a gross one; timing.enabled=true judges finer ones."
    if manifest.plan.command and not manifest.plan.command.resume:
        yield "No resume; command.resume= adds one."


def _gaps_in_cells(verdict: Verdict) -> Iterator[str]:
    cells_by_problem: dict[str, list[CellVerdict]] = {
        "gave no answer": [cell for cell in verdict.cells if cell.outcome == "incomplete"],
        "could not run here": [cell for cell in verdict.cells if cell.outcome == "skipped"],
        "crashed on both stacks": [cell for cell in verdict.cells if cell.outcome == "preexisting" and not cell.tested],
    }
    for problem, cells in cells_by_problem.items():
        if cells:
            yield f"{count(len({cell.id for cell in cells}), 'cell')} {problem}."
    if verdict.skipped:
        yield f"The plan left out {count(len(verdict.skipped), 'combination')} that cannot work; report.md says why."


def _gaps_in_requests(manifest: Manifest, verdict: Verdict) -> Iterator[str]:
    for name, waiver in dict.fromkeys((gap.name, gap.waiver) for gap in verdict.untested if gap.waiver):
        yield f"{name} was not tested, which the waiver '{waiver}' accepts."
    for file, values in manifest.plan.overridden.items():
        yield f"{file} as it was saved: no cell has its {listing(values)}."
    already_listed = {gap.name for gap in verdict.untested}
    unused = sorted({name for names in verdict.unused_changes.values() for name in names} - already_listed)
    if unused:
        names = unused[:_MAX_PACKAGES_NAMED]
        if len(unused) > len(names):
            names.append(f"{len(unused) - len(names)} more")
        yield f"Changed, and used by no cell: {listing(names)}."


def _gaps_in_settings(manifest: Manifest, verdict: Verdict) -> Iterator[str]:
    plan = manifest.plan
    if len(manifest.stacks) == 1:
        yield "No other stack: this one was held only to plain PyTorch."
    if any(model.shrink for model in plan.models.values()):
        yield f"Nothing that needs the real size or the real weights of a {SHRUNK} model."
    lacking = [] if plan.on_gpus else ["GPUs"]
    if manifest.asked.get("launcher") == "local":
        lacking.append("a real network between nodes")
    if lacking:
        yield f"Not run on {listing(lacking, 'or')}."
    if not plan.timed:
        yield "Speed was not judged; timing.enabled=true does that."
    elif not plan.times_every_cell:
        yield _describe_spot_checks(verdict)
    elif untimed := {cell.id for cell in verdict.cells if _could_be_timed(cell) and not cell.ratios}:
        yield f"Speed was not judged in {count(len(untimed), 'cell')}."
    completed = [cell for cell in verdict.cells if coverage.ran_to_the_end(cell)]
    constant_axes = []
    for name in _MAIN_AXES:
        values = {cell.axes[name] for cell in completed}
        if len(values) == 1:
            constant_axes.append(f"{name}={values.pop()}")
    if constant_axes:
        yield f"Nothing but {listing(constant_axes)}, for {plan.steps} steps."
    yield from coverage.missed_pairs(manifest, wording.cells_of(verdict, manifest.candidates[0]))


def _describe_spot_checks(verdict: Verdict) -> str:
    timed = [cell for cell in verdict.cells if cell.ratios]
    if not timed:
        return (
            "Speed was not judged, since none of the spot checks could be timed; timing.enabled=true times all cells."
        )
    cells = count(len({cell.id for cell in timed}), "cell")
    of_steps = [ratio for cell in timed for ratio in cell.ratios if ratio.signal != "memory"]
    suspects = [ratio for ratio in of_steps if ratio.looks_worse]  # such as the mean, after a stall
    visible = max(ratio.visible for ratio in (*suspects, *(cell.ratios[0] for cell in timed)))
    passed = all(ratio.answer != "worse" for ratio in of_steps)
    limit = f", and no slowdown under {visible:.0%}" if passed else ""
    return f"No speed but that of {cells}{limit}; timing.enabled=true times them all."


def _provoked_races(cell: CellVerdict) -> bool:
    ran = cell.axes.get("run_as") == "production" and cell.outcome not in ("skipped", "incomplete")
    return ran and not any(note.startswith(NO_RACE_PROVOKED) for note in cell.notes)


def _could_be_timed(cell: CellVerdict) -> bool:
    return len(cell.stacks) > 1 and cell.axes.get("run_as") != "production"
