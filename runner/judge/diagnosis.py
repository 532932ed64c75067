"""Adds to the cheapest cell of each failing group where it first goes wrong, and why. No outcome depends on this."""

from __future__ import annotations

from collections.abc import Iterator

from runner.judge.assess import Assessor
from runner.judge.changed_settings import CauseSearch
from runner.judge.location import first_wrong, traced_runs
from runner.judge.verdict import BLOCKING, CellVerdict, Verdict
from runner.store.attempt import Evidence
from runner.store.manifest import Manifest, Stack


def cells_to_diagnose(manifest: Manifest, verdict: Verdict) -> Iterator[tuple[Stack, CellVerdict]]:
    """Each with the candidate on which it fails."""
    candidates = {stack.label: stack for stack in manifest.candidates}
    for group in verdict.groups:
        if group.outcome in BLOCKING and not manifest.plan.logs:
            yield candidates[group.candidate], verdict.cell(group.candidate, group.cells[0])


def add(manifest: Manifest, evidence: Evidence, assessor: Assessor, verdict: Verdict) -> Verdict:
    """Uses whichever of the further runs have ended."""
    diagnosed = {}
    for candidate, judged in cells_to_diagnose(manifest, verdict):
        judged = CauseSearch(manifest, evidence, assessor, candidate, judged).verdict()
        if runs := traced_runs.of(manifest, evidence, candidate, judged):
            judged = first_wrong.add(judged, runs, evidence)
        elif judged.lead:
            judged = judged.with_lead(location=first_wrong.of_saved_weights(judged.lead))
        diagnosed[judged.candidate, judged.id] = judged
    return verdict.model_copy(
        update={"cells": [diagnosed.get((cell.candidate, cell.id), cell) for cell in verdict.cells]}
    )
