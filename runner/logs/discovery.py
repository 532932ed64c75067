"""Finds the log that a path stands for, and reads it in whichever format it has."""

from __future__ import annotations

import glob
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from . import curves, formats
from .curves import Log
from .errors import LogError, NoLossError
from .formats.pattern import compiled
from .log_file import PRINTED_SUFFIXES, LogFile
from .rows import Row

_Files = list[Path]  # those that make up one log
_ADVICE = "Log the loss to trainer_state.json, TensorBoard, JSON Lines or CSV, or give a pattern for printed lines"


def read(name: str, pattern: str | None = None) -> Log:
    """Reads a file, a folder, or the newest match of a name with `*`. Raises `LogError`."""
    path = Path(name)
    if not path.exists():
        matches = [Path(match) for match in glob.glob(name, recursive=True)]  # noqa: PTH207
        if not matches:
            raise LogError(f"{name} does not exist. Check the path.")
        path = max(matches, key=lambda match: match.stat().st_mtime_ns)
    return read_folder(path, pattern) if path.is_dir() else _read_files([path], pattern)


def read_folder(folder: Path, pattern: str | None = None, printed: Sequence[Path] = ()) -> Log:
    """The fullest log in a folder, or in the files of `printed` output. Raises `LogError`.

    The fullest is taken, since the last checkpoint's trainer_state.json may stop short.
    """
    logs: list[Log] = []
    problems: list[str] = []
    for same_kind in _candidates(folder, pattern, printed):
        by_path = {}
        for files in same_kind:
            try:
                by_path[files[0]] = _read_files(files, pattern)
            except NoLossError:
                pass
            except LogError as error:
                problems.append(str(error))
        _check_one_run(by_path)
        logs += by_path.values()

    if not logs:
        where = f"{folder} or in what was printed" if printed else folder
        raise LogError(problems[0] if problems else f"no loss was found in {where}. {_ADVICE}.")
    fullest = max(logs, key=lambda log: (len(log.curves["loss"]), "grad_norm" in log.curves))
    if not problems:
        return fullest
    return replace(fullest, notes=[*fullest.notes, f"A log was passed over. {problems[0].replace(f'{folder}/', '')}"])


def _candidates(folder: Path, pattern: str | None, printed: Sequence[Path]) -> Iterator[list[_Files]]:
    """Lists of logs of one kind, which must be of one run. The kinds come in order of preference."""
    if not pattern:
        for log_format in sorted(formats.every(), key=lambda log_format: log_format.preference):
            for name in log_format.file_names:
                yield _logs_named(folder, name, log_format.one_log_per_folder)
    if not printed:
        yield [[path] for path in sorted(path for suffix in PRINTED_SUFFIXES for path in folder.glob(f"*{suffix}"))]
    for path in printed:  # each is a rank's, and may have other losses
        yield [[path]]


def _logs_named(folder: Path, name: str, one_log_per_folder: bool) -> list[_Files]:
    paths = sorted(folder.rglob(name), key=lambda path: (len(path.parts), path))
    if one_log_per_folder:
        return [list(files) for _, files in itertools.groupby(paths, lambda path: path.parent)]
    return [[path] for path in paths]


def _check_one_run(logs: Mapping[Path, Log]) -> None:
    """Each must agree with the longest, as the states of one run's checkpoints do."""
    longest = max(logs, key=lambda path: len(logs[path].curves["loss"]), default=Path())
    for path, log in logs.items():
        losses = logs[longest].curves["loss"]
        if any(repr(losses.get(step)) != repr(loss) for step, loss in log.curves["loss"].items()):  # NaN equals NaN
            raise LogError(f"{longest} and {path} are logs of different runs. Name the one to read.")


def _read_files(files: _Files, pattern: str | None) -> Log:
    try:
        return curves.from_rows(row for path in files for row in _rows(LogFile(path, compiled(pattern))))
    except OSError as error:
        raise LogError(f"{files[0]} cannot be read ({error.strerror}). Check the path.") from None
    except LogError as error:
        message = f"{error}. {_ADVICE}" if str(error).startswith("no training loss") else str(error)
        if not message.endswith((".", "?")):
            message += "."
        raise type(error)(f"{files[0]}: {message}") from None


def _rows(file: LogFile) -> Iterator[Row]:
    log_format = next(log_format for log_format in formats.every() if log_format.recognises(file))
    return log_format.rows(file)
