"""Reads what the user's command logged, and only what this run of it logged."""

from __future__ import annotations

import contextlib
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from ... import logs
from ...logs import discovery, ranks
from ...logs.log import Log
from ...protocol.files import write_atomically
from . import new_content
from .process_logs import ProcessLogs


@dataclass(frozen=True)
class Metrics:
    """Finds the metrics of one run of a command."""

    named: str | None  # command.metrics, filled in and absolute
    options: logs.Options
    output: Path
    scratch: Path

    @property
    def earlier_logs(self) -> Path:
        """The file that lists the logs which were at that place before, for worker/inject/ to watch."""
        return self.scratch / "earlier-logs.json"

    def note_what_is_there(self) -> None:
        """Call it before the command starts. The place may be a fixed one, which holds another run's log."""
        if self.named:
            write_atomically(self._states, json.dumps(new_content.states(self.named)))
            write_atomically(self.earlier_logs, json.dumps(new_content.resumable(self.named)))
            if not Path(self.named).is_relative_to(self.output) or ".." in Path(self.named).parts:
                self._last_user.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self._last_user, str(self.scratch))

    def read(self, printed: list[Path], processes: ProcessLogs) -> Log:
        """The command's curves. `printed` holds each rank's output. Raises `LogError` if there are none of this run."""
        if self.named is None:
            log = discovery.read_folder(self.output, self.options, printed)
        elif resumed := processes.values("read_earlier_log"):
            raise logs.LogError(f"the command read {resumed[0]}, which another run left there. {new_content.CURE}")
        elif self._last_user.exists() and self._last_user.read_text(encoding="utf-8") != str(self.scratch):
            raise logs.LogError(f"another cell used {self.named} at the same time. {new_content.CURE}")
        else:
            before = {
                name: new_content.FileState(*state) for name, state in json.loads(self._states.read_bytes()).items()
            }
            log = new_content.read(self.named, self.options, before, self.scratch / "new-metrics")
        discovery.check_chosen(self.options, [log])
        return ranks.with_every_rank(log.from_step_one(), self._printed_logs(printed))

    def _printed_logs(self, printed: list[Path]) -> list[Log]:
        found = []
        for path in printed:
            with contextlib.suppress(logs.LogError):  # most jobs print losses on one rank, or on none
                found.append(discovery.read(str(path), self.options).from_step_one())
        return found

    @property
    def _states(self) -> Path:
        return self.scratch / "metrics-before.json"

    @property
    def _last_user(self) -> Path:
        """Names the attempt that last started with this place for its metrics."""
        place = hashlib.sha256(str(self.named).encode(errors="replace")).hexdigest()[:16]
        return Path("inputs", "metrics-in-use", place)
