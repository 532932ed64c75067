"""Printed lines of names and numbers, as from torchtitan, torchtune, NeMo, or a script's own `step 1 loss 2.3`."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator

from .. import printed_values
from ..log_file import LogFile
from ..table import Entry
from .base import LogFormat

_WORTH_READING = re.compile(r"step|iter|epoch|update|loss", re.I)
_PROGRESS_BAR = re.compile(
    r"\d+%\|.*\|\s*\d+/\d+"
)  # it is drawn by the clock, so it skips some steps and repeats others


class PlainLines(LogFormat):
    """A line counts if it names its step or epoch, or if it holds an evaluation's loss."""

    order = 1000
    may_share_a_file = True
    file_names = ("log_*.txt",)  # torchtune's

    def recognises(self, file: LogFile) -> bool:
        return True

    def entries(self, file: LogFile) -> Iterator[Entry]:
        read = []
        spelling = _first_spelling()
        for number, line in file.lines():
            if _WORTH_READING.search(line) and not ("%|" in line and _PROGRESS_BAR.search(line)):
                values = {spelling(name): value for name, value in printed_values.of_line(line).items()}
                read.append((number, values, _measures(file, values)))
        has_steps = any({"step", "loss"} <= measures and "split" not in values for _, values, measures in read)
        for number, values, measures in read:
            if "step" in measures or ("epoch" in measures and not has_steps):
                yield number, values
            elif evaluations := _evaluations(file, values):
                yield number, evaluations


def _first_spelling() -> Callable[[str], str]:
    """A function that gives one name to series such as `Loss` and `loss`, which different lines of a script print."""
    first: dict[str, str] = {}
    return functools.cache(lambda name: first.setdefault(re.sub(r"[\s_-]+", " ", name.lower()), name))


def _measures(file: LogFile, values: dict[str, str]) -> set[str]:
    return {found.measure for found in map(file.options.meaning, values) if found}


def _evaluations(file: LogFile, values: dict[str, str]) -> dict[str, str]:
    """Of a line that names no step. A training loss there is a summary, such as an epoch's mean."""
    kept = {}
    for name, value in values.items():
        found = file.options.meaning(name)
        if found and found.measure.startswith("eval_loss"):
            kept[name] = value
        elif found and found.measure == "loss" and "split" in values:
            kept["eval loss"] = value
    if kept and "rank" in values:
        kept["rank"] = values["rank"]
    return kept
