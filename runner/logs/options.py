"""What the user says about how to read a log."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from . import names
from .errors import LogError
from .names import Meaning

if TYPE_CHECKING:
    from .table import Column

# What `series.KEY=` and the groups of a pattern can name, and the measure that each is.
CHOICES = {
    "step": "step",
    "epoch": "epoch",
    "rank": "rank",
    "loss": "loss",
    "grad_norm": "grad_norm",
    "eval_loss": "eval_loss",
    "lr": "lr",
    "step_time": "logged_step_time",
    "tokens_per_second": "logged_tokens_per_second",
    "samples_per_second": "logged_samples_per_second",
    "peak_memory": "logged_peak_memory",
}
CHOSEN = -1  # the priority of a series that the user named


class CsvLayout(NamedTuple):
    """Where the numbers of a CSV file are."""

    path: Path
    delimiter: str
    lines_before: int
    width: int
    wanted: list[int]  # columns
    of_steps: list[int]  # those of them that hold steps


NumberReader = Callable[[CsvLayout], "dict[int, Column] | None"]


@dataclass(frozen=True)
class Options:
    """Raises `LogError` for a bad pattern or a bad key of `series`."""

    pattern: str | None = None  # for printed lines
    series: Mapping[str, str] = field(default_factory=dict)  # by a key of CHOICES, the name that it is logged under
    setting: str = "series"  # what the user types to set that
    read_numbers: NumberReader | None = None  # a faster reader for a large CSV file, which gives None for an untidy one
    report_progress: Callable[[], None] | None = None  # called for each MiB of long output, which can take minutes

    def __post_init__(self) -> None:
        if self.pattern is not None:
            _check_pattern(self.pattern)
        if unknown := [key for key in self.series if key not in CHOICES]:
            raise LogError(f"{self.setting}.{unknown[0]} is not read. Use one of {', '.join(CHOICES)}.")

    def meaning(self, name: str) -> Meaning | None:
        """What a series of that name stands for. None if it is not one of the measures."""
        usual = names.meaning(name)
        for key, chosen in self.series.items():
            if name == chosen:
                return Meaning(CHOICES[key], CHOSEN, usual.unit if usual else None)
        return usual

    def measure(self, name: str) -> str:
        """The measure that a series of that name is. Empty if it is none."""
        found = self.meaning(name)
        return found.measure if found else ""


def _check_pattern(pattern: str) -> None:
    example = r"Write one like 'step (?P<step>\d+).*loss (?P<loss>\S+)'."
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise LogError(f"The pattern is no regular expression ({error}). {example}") from None
    if "loss" not in expression.groupindex:
        raise LogError(f"The pattern has no group named loss. {example}")
    if unknown := [name for name in expression.groupindex if not names.meaning(name)]:
        raise LogError(f"The pattern's group {unknown[0]} is not read. Use one of {', '.join(CHOICES)}.")
