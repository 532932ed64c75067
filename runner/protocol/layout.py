"""The names of the files that the worker writes into a run folder."""

from __future__ import annotations

from pathlib import Path

RESULT_FILE = "result.json"
STARTED_FILE = "started"  # claims an attempt, so that a job that is started again never repeats it


def started_file(step_file: Path) -> Path:
    """The file that is made once the worker is up on every node. It tells a site's trouble from a stack's."""
    return step_file.with_suffix(f".{STARTED_FILE}")


def phase_folder(folder: Path, phase: int) -> Path:
    """Where a phase of an attempt writes its records and logs."""
    return folder if phase == 1 else folder / f"phase-{phase}"


def scratch_folder(folder: Path) -> Path:
    """The folder for checkpoints and the like, which an attempt's phases share. It is removed when the attempt ends."""
    return folder / "scratch"


def records_file(folder: Path, rank: int) -> Path:
    """One rank's records in a phase's folder."""
    return folder / f"rank-{rank}.jsonl"
