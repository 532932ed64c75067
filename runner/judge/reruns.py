"""Two endings that count only if they repeat: a crash on both stacks, and an abort at exit on the candidate alone."""

from __future__ import annotations

from runner.judge.outcomes import CRASH_ON_BOTH, CellAttempts
from runner.judge.verdict import BLOCKING, CellVerdict, Finding
from runner.store.attempt import Attempt

SHARED_CRASH = "It raises the same exception on both stacks, each time, so its settings are not tested."
ABORT_AT_EXIT = "abort at exit"  # the signature of that finding
_CRASHES = 2  # on each stack
# On each stack. An abort that both are equally prone to then passes for the candidate's own at most once in 256.
_EXITS = 4
_DIED = "the process "  # begins the summary of a rank that raised nothing, as after a segmentation fault


def shared_crash(cell: CellVerdict, sides: dict[str, CellAttempts], others_pass: bool) -> CellVerdict:
    """Where other cells pass, the machine is sound, and so the exception is a fault that both stacks have."""
    if cell.outcome != "incomplete" or cell.reason != CRASH_ON_BOTH or not others_pass:
        return cell
    ended = {side: [one for one in own.assessments if _has_ended(one.attempt)] for side, own in sides.items()}
    every = [assessment for own in ended.values() for assessment in own]
    raised = all(one.attempt.status == "crash" and not one.attempt.summary.startswith(_DIED) for one in every)
    if not raised or len({(one.failure.signature, one.failure.step) for one in every if one.failure}) > 1:
        return cell
    if too_few := [side for side, own in ended.items() if len(own) < _CRASHES]:
        return cell.model_copy(update={"reruns_wanted": too_few})
    return cell.model_copy(update={"outcome": "preexisting", "reason": SHARED_CRASH})


def abort_at_exit(cell: CellVerdict, sides: dict[str, CellAttempts], baseline_repeats: list[Attempt]) -> CellVerdict:
    """Any script that leaves its process group open can abort as Python exits, by chance."""
    if "candidate" not in sides or cell.outcome in (*BLOCKING, "incomplete", "skipped"):
        return cell
    runs = {side: [one.attempt for one in own.assessments] for side, own in sides.items()}
    runs["baseline"] += baseline_repeats
    runs = {side: [attempt for attempt in own if attempt.status == "ok"] for side, own in runs.items()}
    if not runs["candidate"] or not all(map(_aborted, runs["candidate"])) or any(map(_aborted, runs["baseline"])):
        return cell
    if too_few := [side for side, own in runs.items() if len(own) < _EXITS]:
        reason = "The command aborted as it exited, on the candidate only. Further runs must show if that was chance."
        return cell.model_copy(update={"outcome": "incomplete", "reason": reason, "reruns_wanted": too_few})
    last = runs["candidate"][-1]
    finding = Finding(
        stack="candidate",
        signal="crash",
        measure="crash",
        step=max(last.series("loss")),
        summary=f"The command aborts as it exits, in {len(runs['candidate'])} runs in a row. The baseline never does.",
        attempt=last.folder,
        signature=ABORT_AT_EXIT,
        blocks=True,
    )
    return cell.model_copy(update={"outcome": "regression", "findings": [finding, *cell.findings], "confirmed": True})


def _has_ended(attempt: Attempt) -> bool:
    return attempt.status not in ("lost", "unusable")


def _aborted(attempt: Attempt) -> bool:
    return bool(attempt.facts.get("aborted_at_exit"))
