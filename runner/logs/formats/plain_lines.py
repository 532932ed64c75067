"""Printed lines of names and numbers, as from torchtitan, torchtune, NeMo, or a script's own `step 1 loss 2.3`."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator

from .. import printed_values
from ..log_file import LogFile
from ..names import COUNTERS, LABELS
from ..table import Entry
from .base import LogFormat

_WORTH_READING = ("step", "iter", "epoch", "update", "loss", "norm", "lr", "rate", "/s")
# It is drawn by the clock, so it skips some steps and repeats others.
_PROGRESS_BAR = re.compile(r"\d+%\|.*\|\s*\d+/\d+")


class PlainLines(LogFormat):
    """A line that names no step or epoch belongs to the one before it."""

    order = 1000
    may_share_a_file = True
    file_names = ("log_*.txt",)  # torchtune's

    def recognises(self, file: LogFile) -> bool:
        return file.suffix not in (".jsonl", ".ndjson") or not file.head.lstrip().startswith("{")

    def entries(self, file: LogFile) -> Iterator[Entry]:
        read = []
        spelling = _first_spelling()
        measures_of = functools.cache(lambda names: {file.options.measure(name) for name in names})
        for number, line in file.lines():
            if _is_worth_reading(line) and not _is_of_another_kind(line):
                values = {spelling(name): value for name, value in printed_values.of_line(line).items()}
                read.append((number, values, measures_of(tuple(values))))
        has_steps = any({"step", "loss"} <= measures and "split" not in values for _, values, measures in read)
        last_counted: dict[str, str] = {}
        for number, values, measures in read:
            if "step" in measures or ("epoch" in measures and not has_steps):
                last_counted = values
                yield number, values
            elif kept := _without_a_summary(file, values):
                counters = [name for name in last_counted if file.options.measure(name) in COUNTERS]
                yield number, {name: last_counted[name] for name in counters} | kept


def _is_worth_reading(line: str) -> bool:
    """A regular expression that ignores case would take minutes on a gigabyte."""
    lowered = line.lower()
    return any(word in lowered for word in _WORTH_READING)


def _is_of_another_kind(line: str) -> bool:
    return line.startswith(("{'", '{"')) or ("%|" in line and _PROGRESS_BAR.search(line) is not None)


def _first_spelling() -> Callable[[str], str]:
    """A function that gives one name to series such as `Loss` and `loss`, which different lines of a script print."""
    first: dict[str, str] = {}
    return functools.cache(lambda name: first.setdefault(re.sub(r"[\s_-]+", " ", name.lower()), name))


def _without_a_summary(file: LogFile, values: dict[str, str]) -> dict[str, str]:
    """The measures of a line that names no step. A training loss there is a mean, and counts only if it is NaN."""
    kept = {}
    for name, value in values.items():
        measure = file.options.measure(name)
        is_a_summary = measure == "loss" and "split" not in values and math.isfinite(float(value))
        if measure and measure not in COUNTERS and not is_a_summary:
            kept[name] = value
    return kept if any(file.options.measure(name) not in LABELS for name in kept) else {}
