"""Tells what a command has logged from what was at that place before it started, which is another run's."""

from __future__ import annotations

import glob
import os
import shutil
import zlib
from pathlib import Path
from typing import NamedTuple

from . import discovery
from .curves import Log, LogError

CURE = "Have the job write to {{output_dir}}, which is new for each run."
_END_BYTES = 4096
_TRAINERS_STATE = "trainer_state.json"


class FileState(NamedTuple):
    size: int
    written_ns: int
    end_checksum: int


def states(metrics: str) -> dict[str, FileState]:
    """Of every file that `command.metrics` takes in."""
    return {
        str(path): FileState(status.st_size, status.st_mtime_ns, _end_checksum(path, status.st_size))
        for path in _files(metrics)
        for status in [path.stat()]
    }


def resumable(metrics: str) -> dict[str, int]:
    """The logs there that a job would read to resume, with their times. It then logs another run's losses anew."""
    if Path(metrics).is_file():
        paths = [Path(metrics), *Path(metrics).parent.glob(f"*/{_TRAINERS_STATE}")]
    else:
        paths = [path for path in _files(metrics) if path.name == _TRAINERS_STATE]
    return {os.path.realpath(path): path.stat().st_mtime_ns for path in paths}


def read(metrics: str, pattern: str | None, before: dict[str, FileState], scratch: Path) -> Log:
    """Reads a copy of the place in `scratch`, which has only the files and the lines that are new."""
    if not before:
        return discovery.named(metrics, pattern)
    changed = [Path(name) for name, state in states(metrics).items() if state != before.get(name)]
    if not changed:
        raise LogError(f"{metrics} was there before the command ran, and it wrote nothing new. {CURE}")
    for path in changed:
        copy = Path(f"{scratch}{os.path.normpath(path)}")
        copy.parent.mkdir(parents=True, exist_ok=True)
        earlier = before.get(str(path))
        if earlier and _was_appended_to(path, earlier):
            _copy_new_lines(path, earlier.size, copy)
        else:
            copy.symlink_to(path)
    try:
        return discovery.named(f"{scratch}{os.path.normpath(metrics)}", pattern)
    except LogError as error:
        raise LogError(f"{str(error).replace(str(scratch), '')} Only what this run wrote is read. {CURE}") from None


def _files(metrics: str) -> list[Path]:
    matches = [metrics] if Path(metrics).exists() else glob.glob(metrics, recursive=True)  # noqa: PTH207
    found = (path for match in map(Path, matches) for path in (match, *match.rglob("*")))
    return list(dict.fromkeys(path for path in found if path.is_file() and os.access(path, os.R_OK)))


def _end_checksum(path: Path, size: int) -> int:
    with path.open("rb") as file:
        start = file.seek(max(0, size - _END_BYTES))
        return zlib.crc32(file.read(size - start))


def _was_appended_to(path: Path, earlier: FileState) -> bool:
    return 0 < earlier.size < path.stat().st_size and _end_checksum(path, earlier.size) == earlier.end_checksum


def _copy_new_lines(path: Path, start: int, copy: Path) -> None:
    with path.open("rb") as source, copy.open("wb") as target:
        header = source.readline()
        source.seek(start)
        if path.suffix in (".csv", ".tsv") and source.readline() != header:
            target.write(header)
        source.seek(start)
        shutil.copyfileobj(source, target)
