"""Finds the named numbers in a printed line, such as `[rank0] epoch 1 | step 20/100 | loss: 2.3 | 9,120 tok/s`."""

from __future__ import annotations

import functools
import re

from .names import EVALUATION_WORDS, meaning

_MAX_LINE = 10_000
_NUMBER = re.compile(
    r"""(?<![^\s:=\[(|])
    ( [-+]? (?: \d{1,3}(?:,\d{3})+(?:\.\d+)? | (?:\d+\.\d+|\.\d+|\d+)(?:e[-+]?\d+)? | nan | inf(?:inity)? ) )
    (?: \s?/\s*\d+ )?  # of so many
    ( \s?(?:[gm]i?b|ms|secs?|s|%)(?![\w/:=]) | \s[a-z]+/(?:s|sec|it|step)(?![\w/:=]|\s[-+.\d]) )?
    (?! \w | \.\d )""",
    re.X | re.I,
)
_BEFORE_A_NUMBER = re.compile(r"(?:\s*(?:tensor|np\.float\d+)\(|[\s:=\[(])*$")
_BEFORE_A_NAME = re.compile(r".*(?:[|,;:=\[\]{}\t]|\s-\s|\s\s|^\s*[/)])")
_COUNTER = re.compile(r"(?:^|(\S+)\s)(step|iter|iteration|epoch)$", re.I)
_NOT_BEFORE_A_COUNTER = ("per", "micro", "time", "sub", "accumulation", "max", "best", "warmup")
_RANK = re.compile(r"\[(?:rank|default)[ :=]?(\d+)\]|^\s*(\d+): |^\[\d+,(\d+)\]<std", re.I)  # torchrun, srun, mpirun


def of_line(line: str) -> dict[str, str]:
    """The numbers by name. A line that is of an evaluation also gets `split`, and one that names its rank `rank`."""
    parts = _NUMBER.split(line[:_MAX_LINE])
    values: dict[str, str] = {}
    has_a_counter = False
    for index in range(1, len(parts), 3):
        name, role = _name(parts[index - 1][-200:], parts[index + 1])
        has_a_counter = has_a_counter or role in ("counter", "evaluation")
        # Before the step come dates, times and places in the source.
        if name and (has_a_counter or role == "measure"):
            values.setdefault(name, parts[index].replace(",", ""))
        if role == "evaluation":
            values["split"] = "eval"
    return values | rank_of(line)


def rank_of(line: str) -> dict[str, str]:
    """The field `rank`, if a launcher or a logger has put one before the line."""
    match = _RANK.search(line, 0, 200)
    return {"rank": match[match.lastindex or 0]} if match else {}


@functools.lru_cache(maxsize=4096)
def _name(text: str, unit: str | None) -> tuple[str, str]:
    """The name that ends the text before a number, and whether it is a counter, an evaluation's, a measure or other."""
    name = _BEFORE_A_NAME.sub("", _BEFORE_A_NUMBER.sub("", text)).strip()
    unit = (unit or "").strip()
    if "/" in unit:
        name = unit
    elif unit and name:
        name = f"{name} ({unit})"
    if not re.search(r"[^\W\d_]{2}|s/", name):
        return "", "other"
    found = meaning(name)
    if found:
        return name, "counter" if found.measure in ("step", "epoch") else "measure"
    counter = _COUNTER.search(name)
    if counter is None or (counter[1] or "").lower() in _NOT_BEFORE_A_COUNTER:
        return name, "other"
    is_an_evaluation = any(word in (*EVALUATION_WORDS, "test") for word in name.lower().split())
    return counter[2], "evaluation" if is_an_evaluation else "counter"
