"""Copies what each of two runs qualified into one run, as its baseline and its candidate."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.errors import UsageError, choose_from
from runner.judge import timed_runs
from runner.judge.judge import Criteria, judge
from runner.plan.cells import Plan, Skip
from runner.protocol.input_facts import FACTS_FILE
from runner.store.collect import FOREIGN, Collector
from runner.store.folder import AttemptId, RunFolder
from runner.store.manifest import Manifest, Stack

_MUST_AGREE = ("steps", "seq_len", "seed", "data", "recipe", "device")


@dataclass(frozen=True)
class Source:
    """One stack of a stored run."""

    run: RunFolder
    manifest: Manifest
    stack: Stack


def find(name: str) -> Source | None:
    """The stack that a name stands for: `DIR` for the one that it judged, or `DIR:STACK`. None if it is no run."""
    folder, _, stack = (name, "", "") if Path(name).expanduser().exists() else name.rpartition(":")
    if not folder or not (run := RunFolder(Path(folder))).holds_a_run():
        return None
    manifest = run.manifest()
    stacks = {known.name: known for known in manifest.stacks}
    if not stack and len(manifest.candidates) == 1:
        return Source(run, manifest, manifest.candidates[0])
    if stack not in stacks:
        raise UsageError(f"Name one of the stacks of {folder}, as {folder}:NAME. {choose_from(stack, stacks)}")
    return Source(run, manifest, stacks[stack])


def store(run: RunFolder, names: Sequence[str], first: Source, second: Source) -> Manifest:
    """Fills a new run folder. Raises `UsageError` if the runs cannot be compared."""
    plan = _shared_plan(first.manifest.plan, second.manifest.plan)
    _check_the_repeats(first)
    manifest = Manifest(
        sweep=first.manifest.sweep,
        asked={"launcher": second.manifest.asked.get("launcher")},
        isolation=second.manifest.isolation,
        plan=plan,
        stacks=[
            first.stack.model_copy(update={"name": "baseline", "label": "baseline"}),
            second.stack.model_copy(update={"name": "candidate", "label": names[1]}),
        ],
        compared=list(names),
    )
    run.begin(manifest)
    _copy_attempts(first, run.path / "attempts" / "baseline")
    _copy_attempts(second, run.path / "attempts" / "candidate")
    for facts in first.run.path.glob(f"inputs/*/{FACTS_FILE}"):
        run.write(facts.relative_to(first.run.path), facts.read_text(encoding="utf-8"))
    return manifest


def _copy_attempts(source: Source, target: Path) -> None:
    """Those of its stack, and the repeats of the references, which only that run's baseline has."""
    ids = {folder: AttemptId.of(folder) for folder in source.run.attempt_folders()}
    its_tasks = {attempt_id.task for attempt_id in ids.values() if attempt_id.stack == source.stack.name}
    collector = Collector(source.run)
    for folder, (stack, task, number) in ids.items():
        is_a_borrowed_repeat = stack == "baseline" and ".repeat" in task and task not in its_tasks
        if stack != source.stack.name and not is_a_borrowed_repeat:
            continue
        attempt = collector.attempt(folder)
        # Times count only in pairs, from the same nodes.
        if not timed_runs.is_timed_run(attempt.folder) and attempt.summary != FOREIGN:
            shutil.copytree(folder, target / task / str(number), symlinks=True)


def _shared_plan(first: Plan, second: Plan) -> Plan:
    cure = "Run both with the same sweep and settings."
    for name in _MUST_AGREE:
        if (of_first := getattr(first, name)) != (of_second := getattr(second, name)):
            raise UsageError(f"The runs differ in {name} ({of_first} and {of_second}), so their results must. {cure}")
    others = {cell.id: cell for cell in second.cells}
    if not (cells := [cell for cell in first.cells if cell.id in others]):
        raise UsageError(f"The runs have no cell in common. {cure}")
    if unlike := [cell.id for cell in cells if cell.reference_group != others[cell.id].reference_group]:
        raise UsageError(f"{unlike[0]} has another global batch or optimizer in each run. {cure}")
    if first.cells_used_as_controls() != second.cells_used_as_controls():
        raise UsageError(f"The runs of this command have different control cells. {cure}")
    # A cell that only the first has stays, and is incomplete, so that a narrower second run cannot pass for it.
    shared = {cell.id for cell in cells}
    alone = [cell for cell in second.cells if cell.id not in shared]
    skipped = [Skip(id=cell.id, axes=cell.axes, reason="Only the second run has it.") for cell in alone]
    return first.model_copy(update={"skipped": skipped, "timed": None, "coverage": None, "changed": {}})


def _check_the_repeats(source: Source) -> None:
    """They ran on that run's baseline. Against another stack's reference that is off, they would read as wide noise."""
    if source.stack is source.manifest.baseline:
        return
    cells = judge(source.manifest, Collector(source.run).evidence(), Criteria(), ()).cells
    its_cells = [cell for cell in cells if cell.candidate == source.stack.label]
    if any(
        finding.of_reference or not source.manifest.plan.is_built_in for cell in its_cells for finding in cell.findings
    ):
        raise UsageError(
            f"The stacks of {source.run.path} disagree, so the noise that it measured is not its candidate's. "
            f"Compare {source.run.path}:baseline, or a run of that candidate alone."
        )
