"""Finds the log that a path stands for, and reads it in whichever format it has."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from . import curves, formats, ranks
from .errors import HOW_TO_LOG, LogError, NoLossError
from .formats.plain_lines import PlainLines
from .log import Log
from .log_file import PRINTED_SUFFIXES, LogFile
from .options import Options

_Files = list[Path]  # those that make up one log
_STRAY_POINTS = 2  # so few may be a summary
_RANK_IN_A_PATH = re.compile(r"rank[_-]?(\d+)", re.I)
_DEFAULTS = Options()


def read(name: str, options: Options = _DEFAULTS) -> Log:
    """Reads a file, a folder, or the newest match of a name with `*`. Raises `LogError`."""
    path = Path(name)
    if not path.exists():
        matches = [Path(match) for match in glob.glob(name, recursive=True)]  # noqa: PTH207
        if not matches:
            raise LogError(f"{name} does not exist. Check the path.")
        if _are_of_ranks(matches):
            return _of_ranks({match: read(str(match), options) for match in matches})
        path = max(matches, key=lambda match: match.stat().st_mtime_ns)
    return read_folder(path, options) if path.is_dir() else _read_files([path], options)


def read_folder(folder: Path, options: Options = _DEFAULTS, printed: Sequence[Path] = ()) -> Log:
    """The best log in a folder, or in the files of `printed` output. Raises `LogError`."""
    logs: list[Log] = []
    problems: list[str] = []
    without_a_loss: list[str] = []
    for same_kind in _candidates(folder, options, printed):
        by_path = {}
        for files in same_kind:
            try:
                by_path[files[0]] = _read_files(files, options)
            except NoLossError as error:
                without_a_loss += [str(error)] if error.names_series else []
            except LogError as error:
                problems.append(str(error))
        if _are_of_ranks(list(by_path)):
            logs.append(_of_ranks(by_path))
        else:
            _check_one_run(by_path)
            logs += by_path.values()

    if not logs:
        where = f"{folder} or in what was printed" if printed else folder
        causes = problems or without_a_loss or [f"no loss was found in {where}. {HOW_TO_LOG}."]
        raise LogError(causes[0])
    best = max(logs, key=_fullness)
    if not problems:
        return best
    return best.with_note(f"A log was passed over. {problems[0].replace(f'{folder}/', '')}")


def check_chosen(options: Options, logs: Sequence[Log]) -> None:
    """Raises `LogError` if the user has picked a series that none of these logs has."""
    found = list(dict.fromkeys(name for log in logs for name in (*log.names.values(), *log.counters, *log.unjudged)))
    for key, name in options.series.items():
        if name not in found:
            raise LogError(f"{options.setting}.{key}={name} is not logged. The series are: {', '.join(found[:40])}.")


def _fullness(log: Log) -> tuple[bool, int, bool]:
    """The longest is taken, since the last checkpoint's trainer_state.json may stop short.

    Plain printed lines come last, since a script often prints less than it writes to a file.
    """
    is_preferred = log.format != PlainLines.__name__ and len(log.steps) > _STRAY_POINTS
    return is_preferred, len(log.steps), "grad_norm" in log.curves


def _candidates(folder: Path, options: Options, printed: Sequence[Path]) -> Iterator[list[_Files]]:
    """Lists of logs of one kind, which must be of one run. The kinds come in order of preference."""
    if not options.pattern:
        for log_format in sorted(formats.every(), key=lambda log_format: log_format.preference):
            yield log_format.find(folder)
    if not printed:
        yield [[path] for path in sorted(path for suffix in PRINTED_SUFFIXES for path in folder.glob(f"*{suffix}"))]
    for path in printed:  # each is a rank's, and may have other losses
        yield [[path]]


def _are_of_ranks(paths: Sequence[Path]) -> bool:
    """Whether they are in places that differ only in a rank's number, as `rank0.log` and `rank1.log` are."""
    places = {str(path.parent if "tfevents" in path.name else path) for path in paths}
    return len(places) > 1 and len({_RANK_IN_A_PATH.sub("", place) for place in places}) == 1


def _rank_numbers(path: Path) -> list[int]:
    return [int(number) for number in _RANK_IN_A_PATH.findall(str(path))]


def _of_ranks(logs: Mapping[Path, Log]) -> Log:
    return ranks.merged([logs[path] for path in sorted(logs, key=_rank_numbers)])


def _check_one_run(logs: Mapping[Path, Log]) -> None:
    """Each must agree with the longest of those that name the loss as it does, as one run's checkpoints do."""
    longest: dict[tuple[str, str], Path] = {}
    for path in sorted(logs, key=lambda path: -len(logs[path].steps)):
        log = logs[path]
        other = longest.setdefault((log.format, log.names["loss"]), path)
        if other == path:
            continue
        losses = logs[other].curves["loss"].points()
        # As text, NaN equals NaN.
        if any(repr(losses.get(step)) != repr(loss) for step, loss in log.curves["loss"].points().items()):
            raise LogError(f"{other} and {path} are logs of different runs. Name the one to read.")


def _read_files(paths: _Files, options: Options) -> Log:
    try:
        return _in_the_best_format([LogFile(path, options) for path in paths])
    except OSError as error:
        raise LogError(f"{paths[0]} cannot be read ({error.strerror}). Check the path.") from None
    except LogError as error:
        end = "" if str(error).endswith((".", "?")) else "."
        error.args = (f"{paths[0]}: {error}{end}",)
        raise


def _in_the_best_format(files: list[LogFile]) -> Log:
    """Printed output may hold both dictionaries and plain lines. A reading that has a NaN is never passed over."""
    logs: list[Log] = []
    errors = []
    for log_format in formats.every():
        if not log_format.recognises(files[0]):
            continue
        try:
            log = curves.from_table(log_format.table(files), files[0].options)
        except LogError as error:
            is_not_its_log = isinstance(error, NoLossError) and log_format.may_share_a_file
            has_a_full_log = any(len(log.steps) > _STRAY_POINTS for log in logs)
            if not (is_not_its_log or has_a_full_log):
                raise
            errors.append(error)
            continue
        logs.append(replace(log, format=type(log_format).__name__, may_drop_nans=log_format.may_drop_nans))
        if not log_format.may_share_a_file:
            break
    if not logs:
        raise max(errors, key=lambda error: isinstance(error, NoLossError) and error.names_series)
    return max(logs, key=lambda log: (bool(log.curves["loss"].non_finite()), _fullness(log)))
