"""Finds the cells whose weights or batches no stack could make. They are skipped, and the others run."""

from __future__ import annotations

from runner.plan.cells import Cell
from runner.store.attempt import Attempt, Evidence
from runner.store.folder import batches_folder, input_task, weights_folder
from runner.store.manifest import Manifest


def failure(manifest: Manifest, evidence: Evidence, folder: str) -> Attempt | None:
    """The last stack's attempt at the input in that folder, if every stack has tried and failed."""
    if folder in evidence.inputs:
        return None
    last_attempts = []
    for stack in manifest.stacks:
        ended = [attempt for attempt in evidence.of(stack.name, input_task(folder)) if attempt.status != "lost"]
        if not ended or ended[-1].status == "ok":
            return None
        last_attempts.append(ended[-1])
    return last_attempts[-1]


def why(manifest: Manifest, evidence: Evidence, cell: Cell) -> str | None:
    """Why the cell has nothing to train, as sentences. None if it has, or may yet have."""
    if attempt := failure(manifest, evidence, weights_folder(cell.model, cell.task)):
        return f"The model {cell.model} cannot be prepared: {_as_a_sentence(attempt)}"
    if attempt := failure(manifest, evidence, batches_folder(cell)):
        return f"The batches of {cell.model} cannot be made: {_as_a_sentence(attempt)}"
    return None


def _as_a_sentence(attempt: Attempt) -> str:
    sentence = attempt.summary if attempt.summary.endswith((".", "?")) else f"{attempt.summary}."
    return sentence if attempt.status in ("unusable", "unsupported") else f"{sentence} Its log is in {attempt.folder}."
