"""Copies the worker's source into the run folder, since no stack has it installed."""

from __future__ import annotations

from pathlib import Path

from runner.config.record import digest
from runner.launch.jobs import WORKER_FOLDER
from runner.protocol.messages import PACKAGE
from runner.store.folder import RunFolder

_ROOT = Path(__file__).parents[1]
_COPIED = ("logs", "protocol", "worker")


def version(*folders: str) -> str:
    """A digest of the copied source, or of the named folders of it, such as `worker/inputs`."""
    return digest(_files(folders or _COPIED))


def stage(run: RunFolder) -> None:
    """Writes the source into the run folder, where every job imports it from."""
    run.write(WORKER_FOLDER / PACKAGE / "__init__.py", "")
    for name, text in _files(_COPIED).items():
        run.write(WORKER_FOLDER / PACKAGE / name, text)


def _files(folders: tuple[str, ...]) -> dict[str, str]:
    paths = [path for folder in folders for path in sorted((_ROOT / folder).rglob("*.py"))]
    return {path.relative_to(_ROOT).as_posix(): path.read_text(encoding="utf-8") for path in paths}
