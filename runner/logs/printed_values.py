"""Finds the named numbers in a printed line, such as `[rank0] epoch 1 | step 20/100 | loss: 2.3 | 9,120 tok/s`."""

from __future__ import annotations

import functools
import itertools
import re
from typing import NamedTuple

from .names import COUNTERS, EVALUATION_WORDS, meaning

_MAX_LINE = 10_000
_NUMBER = re.compile(
    r"""(?<![^\s:=\[(|])
    ( [-+]? (?: \d{1,3}(?:,\d{3})+(?:\.\d+)? | (?:\d+\.\d+|\.\d+|\d+)(?:e[-+]?\d+)? | nan | inf(?:inity)? ) )
    (?: \s?/\s*\d+ )?  # of so many
    ( \s?(?:[gm]i?b|ms|secs?|s|%)(?![\w/:=]) | \s[a-z]+/(?:s|sec|it|step)(?![\w/:=]|\s[-+.\d]) )?
    (?! \w | \.\d )""",
    re.X | re.I,
)
_BEFORE_A_NUMBER = re.compile(r"(?:(?:tensor|np\.float\d+)\(|[\s:=\[(])*$")
_BEFORE_A_NAME = re.compile(r".*(?:[|,;:=\[\]{}\t]|\s-\s|\s\s|^\s*[/)])")
_OF_A_TENSOR = re.compile(r", (?:device='[^']*'|dtype=[\w.]+|grad_fn=<\w*>|requires_grad=\w+)")
_EVALUATION_LABEL = re.compile(
    rf"(?:^|[\s\[|*])({'|'.join(EVALUATION_WORDS)}|test)(?: set| results?| data)?[\s\]:|*,-]*$", re.I
)
_COUNTER = re.compile(r"(?:^|(\S+)\s)(step|iter|iteration|epoch)$", re.I)
_NOT_BEFORE_A_COUNTER = ("per", "micro", "time", "sub", "accumulation", "max", "best", "warmup")
_RANK = re.compile(r"\[(?:rank|default)[ :=]?(\d+)\]|^\s*(\d+): |^\[\d+,(\d+)\]<std", re.I)  # torchrun, srun, mpirun


class _Name(NamedTuple):
    """What the text before a number says of it."""

    text: str  # empty if it has none
    measure: str = ""
    split: str = ""  # a label such as `Eval:` stands before it
    announces_a_loss: bool = False  # as in `Validation loss at step 50: 2.3`, where the loss comes next


def of_line(line: str) -> dict[str, str]:
    """The numbers by name. A line that is of an evaluation also gets `split`, and one that names its rank `rank`."""
    parts = _NUMBER.split(_OF_A_TENSOR.sub("", line[:_MAX_LINE]) if "tensor(" in line else line[:_MAX_LINE])
    values: dict[str, str] = {}
    has_a_counter = False
    previous = _Name("")
    for index in range(1, len(parts), 3):
        name = _name(parts[index - 1][-200:], parts[index + 1])
        if not name.text and previous.announces_a_loss:
            name = _Name("loss", "loss")
        elif previous.measure == "lr" and parts[index - 1] == ", ":  # the next parameter group's
            name = previous
        has_a_counter = has_a_counter or name.measure in COUNTERS
        # Before the step come dates, times and places in the source.
        if name.text and (has_a_counter or name.measure):
            _add(values, name, parts[index].replace(",", ""))
        previous = name
    return values | rank_of(line)


def _add(values: dict[str, str], name: _Name, number: str) -> None:
    text = name.text
    if name.split and any(map(_is_the_loss, values)):  # as in `loss 2.3 | val: loss 2.5`
        text = f"{name.split} {text}"
    elif name.split:
        values["split"] = name.split
    if text in values and name.measure not in COUNTERS:  # as for a second evaluation set
        text = next(f"{text} {count}" for count in itertools.count(2) if f"{text} {count}" not in values)
    values.setdefault(text, number)


def _is_the_loss(name: str) -> bool:
    found = meaning(name)
    return found is not None and found.measure == "loss"


def rank_of(line: str) -> dict[str, str]:
    """The field `rank`, if a launcher or a logger has put one before the line."""
    match = _RANK.search(line, 0, 200)
    return {"rank": match[match.lastindex or 0]} if match else {}


@functools.lru_cache(maxsize=4096)
def _name(text: str, unit: str | None) -> _Name:
    """From the text between two numbers, and the unit that follows the second."""
    trimmed = _BEFORE_A_NUMBER.sub("", text)
    name = _BEFORE_A_NAME.sub("", trimmed)
    label = _EVALUATION_LABEL.search(trimmed.removesuffix(name))
    name = name.strip()
    unit = (unit or "").strip()
    if "/" in unit:
        name = unit
    elif unit and name:
        name = f"{name} ({unit})"
    if not re.search(r"[^\W\d_]{2}|s/", name):
        return _Name("")
    if found := meaning(name):
        return _Name(name, found.measure, _split([label[1]]) if label else "")
    counter = _COUNTER.search(name)
    if counter is None or (counter[1] or "").lower() in _NOT_BEFORE_A_COUNTER:
        return _Name(name)
    words = name.lower().split()
    measure = "epoch" if counter[2].lower() == "epoch" else "step"
    return _Name(counter[2], measure, _split([*words, label[1] if label else ""]), "loss" in words)


def _split(words: list[str]) -> str:
    lower = [word.lower() for word in words]
    if "test" in lower:
        return "test"
    return "eval" if any(word in EVALUATION_WORDS for word in lower) else ""
