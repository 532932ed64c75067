"""Stores a measure's values at many steps as one column, which is far quicker to read than a record for each step."""

from __future__ import annotations

import base64
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

# The keys of a `values` record, which say how the ranks' values become one.
RULES = ("mean", "squares", "same", "most", "sum")


def points_by_measure_and_rule(records: Iterable[dict[str, Any]]) -> dict[tuple[str, str], list[tuple[int, Any]]]:
    """The step and the value of each point in those `values` records."""
    points = defaultdict(list)
    for record in records:
        for rule in RULES:
            for measure, value in record.get(rule, {}).items():
                points[measure, rule].append((record["step"], value))
    return points


def from_records(records: Iterable[dict[str, Any]]) -> list[list[Any]]:
    """A measure, a rule, steps and values for each column. Where all its values are equal, it holds just one."""
    columns = []
    for (measure, rule), points in points_by_measure_and_rule(records).items():
        steps = [step for step, _ in points]
        values = [float(value) for _, value in points]
        in_a_row = range(steps[0], steps[0] + len(steps))
        stored_values = packed("d", values[:1] if len(set(values)) == 1 else values).decode()
        columns.append([measure, rule, stored_steps(in_a_row if steps == list(in_a_row) else steps), stored_values])
    return columns


def stored_steps(steps: Sequence[int]) -> list[int] | str:
    """The arguments of a `range`, or else the steps packed."""
    return [steps.start, steps.stop, steps.step] if isinstance(steps, range) else packed("q", steps).decode()


def packed(type_code: str, numbers: Sequence[Any]) -> bytes:
    """Base64 of their little-endian bytes."""
    as_bytes = array(type_code, numbers)
    if sys.byteorder == "big":
        as_bytes.byteswap()
    return base64.b64encode(as_bytes)
