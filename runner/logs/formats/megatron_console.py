"""What Megatron-LM and its forks print."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..log_file import LogFile
from ..table import Entry
from .base import LogFormat

_ITERATION = re.compile(r"iteration\s+(\d+)/\s*\d+ \|(.*consumed samples:.*)")
_VALIDATION = re.compile(r"validation(\S*) loss at (?:iteration (\d+)|the end of training)([^|]*)\|(.*)")
_MEMORY = re.compile(r"\(after (\d+) iterations\) memory \(MB\) \|(.*)")


class MegatronConsole(LogFormat):
    """One rank prints each line, except those on memory, of which the highest counts."""

    order = 900

    def recognises(self, file: LogFile) -> bool:
        """Its first iteration may come after megabytes of other output, so the whole text is searched."""
        if file.suffix in (".jsonl", ".ndjson"):
            return False
        return any("consumed samples:" in line and _ITERATION.search(line) for _, line in file.lines())

    def entries(self, file: LogFile) -> Iterator[Entry]:
        has_printed_a_loss = False
        peaks: dict[str, dict[str, float]] = {}
        for number, line in file.lines():
            if "|" not in line:
                continue
            if match := _ITERATION.search(line):
                values = _fields(match[2])
                has_printed_a_loss = has_printed_a_loss or "lm loss" in values
                yield number, {"iteration": match[1]} | _with_the_true_loss(values, has_printed_a_loss)
            elif match := _VALIDATION.search(line):
                yield number, _evaluation(match)
            elif match := _MEMORY.search(line):
                peak = peaks.setdefault(match[1], {})
                for name, value in re.findall(r"(max \w+): (\d+\.?\d*)", match[2]):
                    peak[f"{name} (MB)"] = max(float(value), peak.get(f"{name} (MB)", 0.0))
        for step, peak in peaks.items():
            yield None, {"iteration": step, **peak}


def _fields(text: str) -> dict[str, str]:
    """Each ends with a bar, so one that was cut short is left out."""
    pairs = (field.rpartition(":") for field in text.split("|")[:-1])
    return {name.strip(): value.strip() for name, _, value in pairs if name}


def _with_the_true_loss(values: dict[str, str], has_printed_a_loss: bool) -> dict[str, str]:
    """Megatron leaves out a loss that is NaN, and prints 0 or nothing where every step was skipped."""
    nans = values.pop("number of nan iterations", None)
    if nans is None:
        return values
    skipped = values.get("number of skipped iterations", "0") != "0"
    has_another_loss = any(name.endswith("loss") for name in values) and not has_printed_a_loss
    if nans != "0" or not ("lm loss" in values or skipped or has_another_loss):
        return values | {"lm loss": "nan"}
    if skipped and values.get("lm loss", "").startswith("0.000000E"):
        del values["lm loss"]
    return values


def _evaluation(match: re.Match[str]) -> dict[str, str]:
    """The set is named as in its TensorBoard files. The closing evaluations are on other batches, so are apart."""
    set_name, step, which, fields = match.groups()
    if "test" in which:
        set_name += " test"
    elif which.strip():
        set_name += " final"
    values = {"iteration": step} if step else {}
    for name, value in _fields(fields).items():
        if name.endswith(" value"):
            values[f"{name.removesuffix(' value')} validation{set_name}"] = value
    return values
