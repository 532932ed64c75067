"""What to do about a candidate's worst finding: which change is to blame, and the command that finds out more."""

from __future__ import annotations

from dataclasses import dataclass

from runner.formatting import listing
from runner.judge.verdict import Verdict
from runner.plan.sides import WHOLE_STACK_KEYS
from runner.report import rerun_commands, wording
from runner.store.manifest import Manifest, Stack


@dataclass(frozen=True)
class NextStep:
    """A sentence, and the command that it introduces, if any."""

    sentence: str
    command: str | None = None


def of(manifest: Manifest, verdict: Verdict, candidate: Stack) -> NextStep | None:
    """It is about the worst group whose cause is not known. None if there is none, or nothing to compare with."""
    unexplained = [
        summary.example
        for summary in wording.group_summaries(verdict, candidate)
        if summary.blocks and not (summary.example.lead and summary.example.lead.cause)
    ]
    differences = manifest.baseline.differences(candidate)
    if not unexplained or not differences or manifest.compared:
        return None
    cell = unexplained[0]
    if cell.stacks["baseline"].status == "unsupported":
        return None
    command = rerun_commands.for_cell(manifest, candidate, cell.id, verb="bisect")
    named = [key for key in candidate.named if key in WHOLE_STACK_KEYS or key.replace("env.", "$") in differences]
    if len(differences) == 1:
        (changed,) = differences
        blame = f"The change of {changed} is to blame, since nothing else differs."
        if changed not in candidate.versions or changed not in manifest.baseline.versions:
            return NextStep(blame)
        return NextStep(f"{blame} This finds the release, and with --repo URL the commit:", command)
    if len(named) == 1 and named[0] in candidate.versions:
        blame = f"The change of {named[0]} is to blame, or a package that came with it."
        return NextStep(f"{blame} This finds the release, and with --repo URL the commit:", command)
    changes = f"which of {listing(named)}" if named[1:] else "which package"
    return NextStep(f"This finds {changes} is to blame, and since which release:", command)
