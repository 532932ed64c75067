"""Waits for a job's output, which a shared file system may show late. Each job lists what it wrote."""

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

_LISTING_FILE = "left.json"


def write_listing(job: Job) -> None:
    """Record the names and sizes of a job's output files. Runs on the batch host, which wrote each result itself."""
    ended = [folder for folder in job.attempts() if has_entry(folder, RESULT_FILE)]
    files = [*job.folder.glob(f"*.{STARTED_FILE}"), *(folder / RESULT_FILE for folder in ended)]
    files += [records for folder in ended for records in folder.rglob("rank-*.jsonl")]
    sizes = {path.relative_to(job.root).as_posix(): path.stat().st_size for path in files}
    write_atomically(job.folder / _LISTING_FILE, json.dumps({"format": FORMAT, "sizes": sizes}))


@dataclass
class OutputWait:
    """Decides how long a completed job still counts as running because its files are not visible here yet."""

    patience_s: float
    _waiting_since: dict[str, float] = field(default_factory=dict)

    def should_wait(self, job: Job, seen_running: bool) -> bool:
        """Tell whether files of a job that ran to its end are still missing, and may yet appear."""
        waited_s = time.monotonic() - self._waiting_since.setdefault(job.name, time.monotonic())
        if not seen_running:  # it may have ended long ago, so go by the age of its newest file
            with contextlib.suppress(OSError, ValueError):
                last_written = max(path.stat().st_mtime for path in job.folder.iterdir())
                waited_s = time.time() - last_written - self.patience_s
        return waited_s < self.patience_s and not _all_files_visible(job)


def _all_files_visible(job: Job) -> bool:
    with contextlib.suppress(OSError, ValueError, KeyError):
        if has_entry(job.folder, _LISTING_FILE):
            sizes = {job.root / name: size for name, size in formats.load(job.folder / _LISTING_FILE)["sizes"].items()}
            return all(has_entry(path.parent, path.name) and path.stat().st_size >= sizes[path] for path in sizes)
    return False
