"""Finds the log in a folder, and tells each file's form."""

from __future__ import annotations

import glob
import io
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from . import lines, tables, tensorboard
from .curves import Log, LogError, Row, gather

MOST_BYTES = 1 << 30
_READ_WHOLE = 1 << 20
_PRINTED = (".log", ".out")
_EVENTS = "*tfevents*"
_FENCE = re.compile(r"^```\w*[ \t]*$", re.M)  # these two leave the line, so that errors count as an editor does
_COMMENT = re.compile(r"^[ \t]*(?://|#).*", re.M)
_FORMS = ("trainer_state.json", _EVENTS, "*.jsonl", "*.csv")  # the surest first
_ADVICE = "Log the loss to trainer_state.json, TensorBoard, JSON Lines or CSV, or give a pattern for printed lines"


def named(given: str, pattern: str | None = None) -> Log:
    """A file, a folder, or a name with `*`, of whose matches the newest is read."""
    path = Path(given)
    if not path.exists():
        matches = [Path(one) for one in glob.glob(given, recursive=True)]  # noqa: PTH207
        if not matches:
            raise LogError(f"{given} does not exist. Check the path.")
        path = max(matches, key=lambda one: one.stat().st_mtime_ns)
    return in_a_folder(path, pattern) if path.is_dir() else _read([path], pattern)


def in_a_folder(folder: Path, pattern: str | None = None, printed: Sequence[Path] = ()) -> Log:
    """Of the forms that are there, the one that has most, since the last checkpoint's state may stop short."""
    others = [] if printed else sorted(path for form in ("*.log", "*.out") for path in folder.glob(form))
    forms = [*(_of_a_form(folder, form) for form in (() if pattern else _FORMS)), [[path] for path in others]]
    found, problems = list[Log](), list[str]()
    for form in (*forms, *([[path]] for path in printed)):
        alike = {}
        for files in form:
            try:
                alike[files[0]] = _read(files, pattern)
            except LogError as error:
                problems += [str(error)] * ("no training loss" not in str(error) and "no column" not in str(error))
        _check_one_run(alike)
        found += alike.values()
    if not found:
        where = f"{folder}{' or in what was printed' * bool(printed)}"
        raise LogError(problems[0] if problems else f"no loss was found in {where}. {_ADVICE}.")
    fullest = max(found, key=lambda log: (len(log.curves["loss"]), "grad_norm" in log.curves))
    passed_over = [f"A log was passed over. {problem.replace(f'{folder}/', '')}" for problem in problems[:1]]
    return replace(fullest, notes=[*fullest.notes, *passed_over])


def _check_one_run(logs: Mapping[Path, Log]) -> None:
    """Each checkpoint's state begins as the next one's does."""
    longest = max(logs, key=lambda path: len(logs[path].curves["loss"]), default=Path())
    for path, log in logs.items():
        losses = logs[longest].curves["loss"]
        if any(repr(losses.get(step)) != repr(loss) for step, loss in log.curves["loss"].items()):
            raise LogError(f"{longest} and {path} are logs of different runs. Name the one to read.")


def _of_a_form(folder: Path, form: str) -> list[list[Path]]:
    """The event files of one folder are one log, since each resume begins another."""
    files = sorted(folder.rglob(form), key=lambda path: (len(path.parts), path))
    if form != _EVENTS:
        return [[path] for path in files]
    return [list(group) for _, group in itertools.groupby(files, lambda path: path.parent)]


def _read(files: list[Path], pattern: str | None) -> Log:
    try:
        return gather(row for path in files for row in _rows(path, lines.compiled(pattern)))
    except OSError as error:
        raise LogError(f"{files[0]} cannot be read ({error.strerror}). Check the path.") from None
    except LogError as error:
        told = f"{error}. {_ADVICE}" if "no training loss" in str(error) else str(error)
        raise LogError(f"{files[0]}: {told}{'' if told.endswith(('.', '?')) else '.'}") from None


def _rows(path: Path, pattern: re.Pattern[str] | None) -> Iterator[Row]:
    if path.suffix in _PRINTED and path.is_file() and path.stat().st_size > _READ_WHOLE:
        return lines.of_a_pattern(_streamed(path), pattern) if pattern else lines.of_lines(_streamed(path), False)
    if not path.is_file() or path.stat().st_size > MOST_BYTES:
        raise LogError("it is no plain file within the limit of 1 GiB. Cut it down to the lines with metrics")
    content = path.read_bytes()
    if path.match(_EVENTS):
        return tensorboard.read(content)
    if content.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")):
        raise LogError("it is a workbook or an archive. Unpack it, or save it as CSV")
    text = re.sub(r"\r\n?", "\n", content.decode(json.detect_encoding(content), errors="replace"))
    if not text.strip():
        raise LogError("no training loss was found in it, since it is empty")
    if pattern:
        return lines.of_a_pattern(io.StringIO(text), pattern)
    text = _FENCE.sub("", text)
    bare = _COMMENT.sub("", text)
    suffix, first = path.suffix.lower(), bare[:10_000].lstrip().partition("\n")[0].strip()
    one_a_line = first.endswith("}") and '"log_history"' not in text[:100_000]
    if not one_a_line and (first in ("{", "[") or re.match(r'\{\s*"|\[\s*[{\[]', first)) and suffix not in _PRINTED:
        return lines.of_json(bare)
    if suffix in (".csv", ".tsv") or (
        suffix not in _PRINTED and "{" not in text[:10_000] and tables.has_a_header(text)
    ):
        return tables.read(text, path.name)
    return lines.of_lines(io.StringIO(text), strict=suffix in (".jsonl", ".ndjson"))


def _streamed(path: Path) -> Iterator[str]:
    """A job may print gigabytes, and with no line break."""
    with path.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors="replace") as file:
        while line := file.readline(_READ_WHOLE):
            yield line
