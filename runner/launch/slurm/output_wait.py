"""A shared file system may show a node's files late. So each job lists what it leaves, and is waited for."""

from __future__ import annotations

import contextlib
import json
import time
from dataclasses import dataclass, field

from runner.launch.jobs import Job
from runner.protocol.files import has_entry, write_atomically
from runner.protocol.layout import RESULT_FILE, STARTED_FILE
from runner.protocol.version import FORMAT
from runner.store import formats

_FILE = "left.json"


def note(job: Job) -> None:
    """On the batch host, which wrote each result itself."""
    ended = [folder for folder in job.attempts() if has_entry(folder, RESULT_FILE)]
    files = [*job.folder.glob(f"*.{STARTED_FILE}"), *(folder / RESULT_FILE for folder in ended)]
    files += [records for folder in ended for records in folder.rglob("rank-*.jsonl")]
    sizes = {path.relative_to(job.root).as_posix(): path.stat().st_size for path in files}
    write_atomically(job.folder / _FILE, json.dumps({"format": FORMAT, "sizes": sizes}))


@dataclass
class OutputWait:
    patience_s: float
    _since: dict[str, float] = field(default_factory=dict)

    def are_awaited(self, job: Job, seen_running: bool) -> bool:
        """Of a job that has run to its end. Unless it was seen running, that may have been long ago."""
        waited = time.monotonic() - self._since.setdefault(job.name, time.monotonic())
        with contextlib.suppress(OSError, ValueError):
            if not seen_running:
                waited = time.time() - max(path.stat().st_mtime for path in job.folder.iterdir()) - self.patience_s
        return waited < self.patience_s and not _have_come(job)


def _have_come(job: Job) -> bool:
    with contextlib.suppress(OSError, ValueError, KeyError):
        if has_entry(job.folder, _FILE):
            sizes = {job.root / name: size for name, size in formats.load(job.folder / _FILE)["sizes"].items()}
            return all(has_entry(path.parent, path.name) and path.stat().st_size >= sizes[path] for path in sizes)
    return False
