"""Tells what a command has logged from what an earlier run left at the same place."""

from __future__ import annotations

import glob
import os
import shutil
import zlib
from pathlib import Path
from typing import NamedTuple

from ...logs import LogError, Options, discovery
from ...logs.log import Log

CURE = "Have the job write to {{output_dir}}, which is new for each run."
_END_BYTES = 4096
_TRAINERS_STATE = "trainer_state.json"


class FileState(NamedTuple):
    """Enough to tell whether a file was left alone, appended to, or written anew."""

    size: int
    written_ns: int
    end_checksum: int


def states(metrics: str) -> dict[str, FileState]:
    """By path, the state of every file that `command.metrics` takes in."""
    return {
        str(path): FileState(status.st_size, status.st_mtime_ns, _end_checksum(path, status.st_size))
        for path in _files(metrics)
        for status in [path.stat()]
    }


def resumable(metrics: str) -> dict[str, int]:
    """By path, the times of the logs there that a job would read to resume. It would log their losses as its own."""
    if Path(metrics).is_file():
        paths = [Path(metrics), *Path(metrics).parent.glob(f"*/{_TRAINERS_STATE}")]
    else:
        paths = [path for path in _files(metrics) if path.name == _TRAINERS_STATE]
    return {os.path.realpath(path): path.stat().st_mtime_ns for path in paths}


def read(metrics: str, options: Options, before: dict[str, FileState], scratch: Path) -> Log:
    """Reads only the files and lines that are new since `before`, through a copy in `scratch`. Raises `LogError`."""
    if not before:
        return discovery.read(metrics, options)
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
        return discovery.read(f"{scratch}{os.path.normpath(metrics)}", options)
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
