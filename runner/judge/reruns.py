"""Two failures that count only if they repeat: a crash on both stacks, and an abort at exit on the candidate alone."""

from __future__ import annotations

from runner.judge.assessment import Assessment
from runner.judge.outcomes import CRASH_ON_BOTH, CellAttempts
from runner.judge.verdict import BLOCKING, CellVerdict, Finding
from runner.store.attempt import Attempt

SHARED_CRASH = "It raises the same exception on both stacks, each time, so its settings are not tested."
ABORT_AT_EXIT = "abort at exit"  # the signature of that finding

_CRASHES_NEEDED = 2  # on each stack
# On each stack. An abort that both are equally prone to then passes for the candidate's own at most once in 256.
_EXITS_NEEDED = 4
_DIED = "the process "  # begins the summary of a rank that raised nothing, as after a segmentation fault


def shared_crash(cell: CellVerdict, sides: dict[str, CellAttempts], others_pass: bool) -> CellVerdict:
    """Makes a crash on both stacks `preexisting` once it has repeated, and asks for reruns until then.

    That needs other cells to pass, which shows that the machine is not the cause.
    """
    if cell.outcome != "incomplete" or cell.reason != CRASH_ON_BOTH or not others_pass:
        return cell
    ended = {side: _ended(attempts) for side, attempts in sides.items()}
    assessments = [*ended["baseline"], *ended["candidate"]]
    failures = [assessment.failure for assessment in assessments if assessment.failure]
    all_raised = all(_raised(assessment.attempt) for assessment in assessments)
    if not all_raised or len({(failure.signature, failure.step) for failure in failures}) > 1:
        return cell
    if too_few := [side for side in ended if len(ended[side]) < _CRASHES_NEEDED]:
        return cell.model_copy(update={"reruns_wanted": too_few})
    return cell.model_copy(update={"outcome": "preexisting", "reason": SHARED_CRASH})


def abort_at_exit(cell: CellVerdict, sides: dict[str, CellAttempts], baseline_repeats: list[Attempt]) -> CellVerdict:
    """Makes a command that always aborts at exit on the candidate, and never on the baseline, a regression.

    Any script that leaves its process group open can abort by chance as Python exits, so it first asks for reruns.
    """
    if "candidate" not in sides or cell.outcome in (*BLOCKING, "incomplete", "skipped"):
        return cell
    attempts = {side: [assessment.attempt for assessment in sides[side].assessments] for side in sides}
    attempts["baseline"] += baseline_repeats
    runs = {side: [attempt for attempt in attempts[side] if attempt.status == "ok"] for side in sides}
    if not runs["candidate"] or not all(map(_aborted, runs["candidate"])) or any(map(_aborted, runs["baseline"])):
        return cell
    if too_few := [side for side in runs if len(runs[side]) < _EXITS_NEEDED]:
        reason = "The command aborted as it exited, on the candidate only. Further runs must show if that was chance."
        return cell.model_copy(update={"outcome": "incomplete", "reason": reason, "reruns_wanted": too_few})
    last = runs["candidate"][-1]
    finding = Finding(
        stack="candidate",
        signal="crash",
        measure="crash",
        step=max(last.measured.series("loss"), default=1),
        summary=f"The command aborts as it exits, in {len(runs['candidate'])} runs in a row. The baseline never does.",
        attempt=last.folder,
        signature=ABORT_AT_EXIT,
        blocks=True,
    )
    return cell.model_copy(update={"outcome": "regression", "findings": [finding, *cell.findings], "confirmed": True})


def _ended(attempts: CellAttempts) -> list[Assessment]:
    return [assessment for assessment in attempts.assessments if assessment.attempt.has_ended]


def _raised(attempt: Attempt) -> bool:
    return attempt.status == "crash" and not attempt.summary.startswith(_DIED)


def _aborted(attempt: Attempt) -> bool:
    return bool(attempt.facts.get("aborted_at_exit"))
