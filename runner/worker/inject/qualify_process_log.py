"""Notes which Python a process of the user's command is, what it imports, and whether it ends in an exception.

It also starts the import hook, if probes were asked for. Each note is written at once, since the process may be killed.
It may run in any Python that the command starts, so it imports nothing of the worker.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

LOG_VARIABLE = "QUALIFY_PROCESS_LOG"  # the file to append to
EARLIER_VARIABLE = "QUALIFY_EARLIER_LOGS"  # a JSON file: by path, when an earlier run last wrote each of its logs


class ProcessLog:
    """Writes the notes. It joins `sys.meta_path` to be told of imports and metadata look-ups, and finds nothing."""

    def __init__(self, path: str, earlier: dict[str, int]) -> None:
        self._path = Path(path)
        self._earlier = earlier
        self._imported: set[str] = set()

    def note(self, kind: str, value: str | None, **more: str | None) -> None:
        """Appends one line to the log."""
        line = json.dumps({"pid": os.getpid(), "prefix": sys.prefix, "kind": kind, "value": value, **more})
        with contextlib.suppress(OSError), self._path.open("a", encoding="utf-8") as file:
            file.write(f"{line}\n")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """Notes an import once a submodule is sought. Before that, a library may only be testing for the package."""
        if "." in name:
            self._note_import(name.partition(".")[0])

    def find_distributions(self, context: Any = None) -> list[Any]:
        """Notes that a package's metadata was looked up."""
        if getattr(context, "name", None):
            self.note("looked_up", context.name)
        return []

    def on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Notes that a log which an earlier run wrote is opened for reading."""
        if event == "open" and isinstance(arguments[0], (str, os.PathLike)) and "r" in (arguments[1] or ""):
            path = os.path.realpath(arguments[0])
            if path in self._earlier and Path(path).exists() and Path(path).stat().st_mtime_ns == self._earlier[path]:
                self.note("read_earlier_log", path)

    def on_exit(self) -> None:
        """Notes every module that was imported, and an exception that nothing caught."""
        for name in list(sys.modules):
            if "." not in name:
                self._note_import(name)
        error = getattr(sys, "last_value", None)  # Python sets it as it prints an exception that nothing caught
        is_a_probe = sys.argv[:1] == ["-c"]  # libraries and scripts try imports in that way
        if isinstance(error, Exception) and not is_a_probe:
            self.note("raised", f"{type(error).__name__}: {error}"[:1000])

    def _note_import(self, name: str) -> None:
        if name not in self._imported and name in sys.modules:
            self._imported.add(name)
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            self.note("imported", name, file=file if isinstance(file, str) else None)


def _start() -> None:
    earlier = json.loads(Path(os.environ[EARLIER_VARIABLE]).read_bytes()) if EARLIER_VARIABLE in os.environ else {}
    log = ProcessLog(os.environ[LOG_VARIABLE], earlier)
    log.note("started", sys.executable)
    sys.meta_path.insert(0, log)
    atexit.register(log.on_exit)
    if earlier:
        sys.addaudithook(log.on_audit_event)
    if "QUALIFY_PROBES" in os.environ:
        importlib.import_module("qualify_import_hook")


if __name__ == "qualify_process_log" and LOG_VARIABLE in os.environ:
    _start()
