"""MLflow's file store, in which a run's `metrics` folder has a file for each series."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import LogError
from ..log_file import LogFile
from ..names import meaning
from ..table import Entry
from .base import LogFormat

_FOLDER = "metrics"
_MAX_DEPTH = 4  # a name with slashes makes folders
_LINE = re.compile(r"\d{12,14} (\S+) (-?\d+)(?: \S+ \S+)?")  # milliseconds, value and step, and maybe a dataset


class MlflowFiles(LogFormat):
    """Any one file of a run stands for all of them."""

    preference = 35

    def find(self, folder: Path) -> list[list[Path]]:
        folders = [path for path in (folder, *sorted(folder.rglob(_FOLDER))) if path.name == _FOLDER and path.is_dir()]
        return [files[:1] for files in map(_series_files, folders) if files]

    def recognises(self, file: LogFile) -> bool:
        return _LINE.fullmatch(file.head.strip().partition("\n")[0].strip()) is not None

    def entries(self, file: LogFile) -> Iterator[Entry]:
        parents = file.path.absolute().parents
        folder = next((parent for parent in parents[:_MAX_DEPTH] if parent.name == _FOLDER), None)
        if folder is None:
            yield from _points(file, file.path.name if meaning(file.path.name) else file.path.stem)
            return
        for path in _series_files(folder):
            yield from _points(LogFile(path, file.options), path.relative_to(folder).as_posix())


def _series_files(folder: Path) -> list[Path]:
    files = []
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                if _LINE.fullmatch(file.readline(1000).strip()):
                    files.append(path)
    return files


def _points(file: LogFile, name: str) -> Iterator[Entry]:
    lines = [(number, line.strip()) for number, line in file.lines() if line.strip()]
    matches = [(number, _LINE.fullmatch(line)) for number, line in lines]
    # A value that is logged with no step gets step 0.
    has_steps = len(matches) == 1 or any(match and match[2] != "0" for _, match in matches)
    for count, (number, match) in enumerate(matches, start=1):
        if match:
            yield number, {"step": match[2] if has_steps else count, name: match[1]}
        elif count < len(matches):  # the last may have been cut short
            raise LogError(f"line {number} of {name} is not a time, a value and a step. Mend or remove it")
