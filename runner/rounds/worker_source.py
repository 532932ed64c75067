"""The worker's source, which each run folder carries, since no stack has it installed."""

from __future__ import annotations

from pathlib import Path

from runner import worker
from runner.launch.jobs import WORKER_FOLDER
from runner.plan.record import digest
from runner.store.folder import RunFolder
from runner.worker.protocol import PACKAGE

_ROOT = Path(worker.__file__).parent


def version(within: str = "") -> str:
    return digest(_files(within))


def hand_over(run: RunFolder) -> None:
    for name, text in _files("").items():
        run.write(WORKER_FOLDER / PACKAGE / name, text)


def _files(within: str) -> dict[str, str]:
    paths = sorted((_ROOT / within).rglob("*.py"))
    return {path.relative_to(_ROOT).as_posix(): path.read_text(encoding="utf-8") for path in paths}
