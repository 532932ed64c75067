"""Has the Python processes of the user's command keep a log, and reads it. worker/inject/ writes it."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Mapping
from importlib import util
from pathlib import Path
from typing import Any

from ...protocol import startup_hook
from .. import inject
from ..inject.qualify_process_log import EARLIER_VARIABLE, LOG_VARIABLE

_FOLDER = str(Path(inject.__file__).absolute().parent)


def variables(log: Path, earlier_logs: Path | None, inherited: Mapping[str, str]) -> dict[str, str]:
    """The environment variables that make a command's Python processes write to `log`."""
    added = {LOG_VARIABLE: str(log), startup_hook.FOLDER_VARIABLE: _FOLDER}
    added["PYTHONPATH"] = os.pathsep.join(filter(None, [_FOLDER, inherited.get("PYTHONPATH")]))
    if earlier_logs:
        added[EARLIER_VARIABLE] = str(earlier_logs)
    return added


class ProcessLogs:
    """The notes that a command's Python processes wrote."""

    def __init__(self, files: list[Path]) -> None:
        self._notes: list[dict[str, Any]] = []
        for file in filter(Path.exists, files):
            for line in file.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # a process that was killed in the middle of a line
                    self._notes.append(json.loads(line))

    def values(self, kind: str) -> list[str]:
        """The values of all notes of one kind."""
        return [note["value"] for note in self._notes if note["kind"] == kind]

    def facts(self) -> dict[str, Any]:
        """What the command used of this stack. Call it in the stack's own Python."""
        own_prefixes = {note["prefix"] for note in self._notes if _same_path(note["prefix"], sys.prefix)}
        own = [note for note in self._notes if note["prefix"] in own_prefixes]
        imports = {(note["value"], note["file"]) for note in own if note["kind"] == "imported"}
        started = [note for note in self._notes if note["kind"] == "started"]
        others = {note["value"] for note in started if note["prefix"] not in own_prefixes}
        # Libraries look up the versions of many packages that they never use. A process without torch trains nothing,
        # so a package's version is all that it can depend on.
        with_torch = {note["pid"] for note in own if (note["kind"], note["value"]) == ("imported", "torch")}
        looked_up = {note["value"] for note in own if note["kind"] == "looked_up" and note["pid"] not in with_torch}
        return {
            "used_stack_python": bool(own),
            "other_pythons": sorted(filter(None, others)),
            "imported": sorted({name for name, file in imports if _is_of_this_stack(name, file)}),
            "looked_up": sorted(looked_up),
        }


def _is_of_this_stack(module: str, file: str | None) -> bool:
    """A checkout in the command's folder, or on its PYTHONPATH, can hide the stack's copy."""
    if module in sys.stdlib_module_names or not module.isidentifier() or module == "__main__":
        return False
    spec = util.find_spec(module)
    if spec is None:
        return False
    return file is None or (spec.origin is not None and _same_path(file, spec.origin))


def _same_path(first: str, second: str) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)
