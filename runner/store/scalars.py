"""Merges the single numbers that a phase's ranks recorded into traces."""

from __future__ import annotations

import binascii
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from runner.protocol import columns
from runner.store.attempt import SCALAR, Array, Check, Trace

_RANKS_AGREE_WITHIN = 1e-6
_NEED_EVERY_RANK = ("mean", "squares")
_OverRanks = Callable[[np.ufunc], Array]  # reduces each step's values with that function


class _Column(NamedTuple):
    steps: range | list[int]
    values: Array  # one for each step, or one for all


def merge(records: dict[str, list[dict[str, Any]]], ranks: int) -> tuple[dict[str, Trace], Check | None]:
    """The traces of `values` and `columns` records, and the check that the ranks agree on those that they must."""
    parts: dict[tuple[str, str], list[_Column]] = defaultdict(list)
    for key, points in columns.points_by_measure_and_rule(records["values"]).items():
        steps, values = np.array(points, dtype=np.float64).T
        parts[key].append(_Column(steps.astype(int).tolist(), values))
    for record in records["columns"]:
        for measure, rule, steps, values in record["columns"]:
            parts[measure, rule].append(_Column(_read_steps(steps), _read_values(values)))
    if not parts:
        return {}, None

    traces = {}
    first_disagreements = {}
    with np.errstate(invalid="ignore"):  # every rule passes NaN on
        for (measure, rule), of_measure in sorted(parts.items()):
            trace, disagreement = _trace(of_measure, rule, ranks)
            if trace.steps:
                traces[measure] = trace
            if disagreement is not None:
                first_disagreements[measure] = disagreement
    last_step = max([1, *(trace.steps[-1] for trace in traces.values())])
    return traces, Check(min(first_disagreements.values(), default=last_step), tuple(first_disagreements))


def curves(records: list[dict[str, Any]]) -> dict[str, Trace]:
    """The traces that were recorded whole, from a log."""
    steps_of: dict[str, tuple[int, ...]] = {}  # most curves of a log have the same steps
    traces = {}
    for record in records:
        key = str(record["steps"])
        if key not in steps_of:
            steps_of[key] = tuple(_read_steps(record["steps"]))
        steps = steps_of[key]
        traces[record["measure"]] = Trace(steps, SCALAR, _read_values(record["values"]).reshape(len(steps), 1, 1))
    return traces


def _read_steps(stored: list[int] | str) -> range | list[int]:
    if isinstance(stored, list):
        return range(*stored)
    return list(np.frombuffer(binascii.a2b_base64(stored), "<i8").tolist())


def _read_values(stored: str) -> Array:
    return np.frombuffer(binascii.a2b_base64(stored), "<f8")


def _trace(parts: list[_Column], rule: str, ranks: int) -> tuple[Trace, int | None]:
    """The trace, and the first step at which `same` values differ."""
    first = parts[0].steps
    if len(parts) == ranks and isinstance(first, range) and all(part.steps == first for part in parts):
        values, differs = _apply(
            rule, ranks, lambda function: functools.reduce(function, (part.values for part in parts))
        )
        disagreement = first[int(differs.argmax())] if differs.any() else None
        by_step = np.broadcast_to(values.reshape(-1, 1, 1), (len(first), 1, 1))  # a constant takes no memory
        return Trace(_shared(first), SCALAR, by_step), disagreement

    step_of_each = np.concatenate([np.array(part.steps) for part in parts])
    order = np.argsort(step_of_each, kind="stable")
    in_order = np.concatenate([np.broadcast_to(part.values, len(part.steps)) for part in parts])[order]
    steps, starts, counts = np.unique(step_of_each[order], return_index=True, return_counts=True)
    values, differs = _apply(rule, ranks, lambda function: function.reduceat(in_order, starts))
    disagreement = int(steps[differs.argmax()]) if differs.any() else None
    if rule in _NEED_EVERY_RANK:
        steps = steps[counts == ranks]
        values = values[counts == ranks]
    return Trace(_shared(tuple(steps.tolist())), SCALAR, values.reshape(-1, 1, 1)), disagreement


def _apply(rule: str, ranks: int, over_ranks: _OverRanks) -> tuple[Array, Any]:
    """By step, the one value, and whether the ranks differ where they must not."""
    if rule == "mean":
        values = over_ranks(np.add) / ranks
    elif rule == "sum":
        values = over_ranks(np.add)
    elif rule == "squares":
        values = np.sqrt(over_ranks(np.add))
    else:
        values = over_ranks(np.maximum)
    if rule != "same":
        return values, np.False_
    return values, values - over_ranks(np.minimum) > _RANKS_AGREE_WITHIN * np.abs(values)


@functools.lru_cache(maxsize=256)
def _shared(steps: range | tuple[int, ...]) -> tuple[int, ...]:
    """One copy for all traces. A long run's steps would take five times the memory of its values."""
    return tuple(steps)
