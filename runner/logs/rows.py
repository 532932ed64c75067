"""Turns the named values of one log entry into a row, however the names are spelt."""

from __future__ import annotations

import functools
import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from .errors import LogError

Row = dict[str, float]  # by measure, and under SOURCE a number for the run or rank that logged it

SOURCE = "source"
EMPTY = ("", "-", "n/a", "na", "#n/a", "null", "none")
# Each measure's spellings, the most certain first, as `_normalised` gives them.
SPELLINGS = {
    "step": ("global step", "trainer global step", "step", "steps", "current steps", "iteration", "iter", "update"),
    "loss": ("loss", "lm loss", "loss step"),
    "grad_norm": ("grad norm", "gradient norm", "gradnorm", "gnorm", "global grad norm"),
    "eval_loss": (
        "eval loss",
        "val loss",
        "valid loss",
        "validation loss",
        "loss val",
        "loss validation",
        "loss eval",
        "evaluation loss",
    ),
    "epoch": ("epoch",),
}
_SOURCE_FIELDS = ("run_id", "run_uuid", "run id", "run", "run_name", "rank")
_SPLIT_FIELDS = ("split", "mode", "phase", "stage")


class Meaning(NamedTuple):
    """What a column or key stands for."""

    measure: str
    priority: int  # of its spelling. Where two names stand for one measure, the lower number wins


@functools.lru_cache(maxsize=4096)
def meaning(name: str) -> Meaning | None:
    """None for a name that is not one of the measures."""
    if name.endswith(("__MIN", "__MAX")):  # a tracker's export, in which `run - train/loss` is the value
        return None
    normalised = _normalised(name)
    for measure, spellings in SPELLINGS.items():
        if normalised in spellings:
            return Meaning(measure, spellings.index(normalised))
    return None


def row_of(fields: Mapping[str, object], line: int | None = None) -> Row:
    """The measures among an entry's fields. Raises `LogError`, naming the line, for one that is not a number."""
    if "train_runtime" in fields:  # Trainer's closing summary, whose train_loss is the mean of the whole run
        return {}
    known = []
    for name, value in fields.items():
        found = meaning(str(name))
        if found and str(value).lower() not in EMPTY and not isinstance(value, (dict, list)):
            known.append((found, value))
    row = {}
    for found, value in sorted(known, key=lambda pair: pair[0].priority, reverse=True):  # so that the best is set last
        try:
            row[found.measure] = float(str(value))
        except ValueError:
            where = "" if line is None else f"on line {line}, "
            raise LogError(f"{where}its {found.measure} {str(value)[:40]!r} is not a number") from None
    return with_labels(row, fields)


def with_labels(row: Row, fields: Mapping[str, object]) -> Row:
    """Applies the fields that say which run or rank logged the row, and whether it is of training or evaluation."""
    labels = {}
    for name, value in fields.items():
        if str(name).lower() in (*_SOURCE_FIELDS, *_SPLIT_FIELDS):
            labels[str(name).lower()] = str(value).lower()
    source = [labels[name] for name in _SOURCE_FIELDS if name in labels]
    if source:
        row = row | {SOURCE: float(zlib.crc32(repr(source).encode()))}
    split = next((labels[name] for name in _SPLIT_FIELDS if name in labels), "")
    if not split.startswith(("val", "eval", "dev", "test")):
        return row
    evaluation = {name: value for name, value in row.items() if name not in ("loss", "grad_norm")}
    if "loss" in row and split != "test":
        evaluation["eval_loss"] = row["loss"]
    return evaluation


def _normalised(name: str) -> str:
    """Lower-case words, without a run's name, units in brackets, or the word `train`."""
    without_run = name.rpartition(" - ")[2]
    spaced = re.sub(r"\((?![Tt]rain|[Vv]al|[Ee]val|[Tt]est).*?\)|(?<=[a-z])(?=[A-Z])", " ", without_run)
    words = " ".join(re.findall(r"[a-z0-9]+", spaced.lower()))
    return re.sub(r"^train(ing)? | train(ing)?$", "", words, count=1)
