"""Merges the records of a phase's ranks into traces, checks and facts."""

from __future__ import annotations

import binascii
import functools
import sys
from collections import defaultdict
from typing import Any

import numpy as np

from runner.protocol.module_points import ModulePoint
from runner.store.attempt import SCALAR, Array, Check, Trace, TracedStep

Record = dict[str, Any]
Records = dict[str, list[Record]]  # by kind, from every rank

# How the ranks' values become one. `mean` and `squares` need a value from every rank.
_RULES = ("mean", "squares", "same", "most", "sum")
_RANKS_AGREE_WITHIN = 1e-6


def facts(earlier: dict[str, Any], records: list[Record], failed_rank: int | None) -> dict[str, Any]:
    """Lays the records over the facts of `earlier` phases. Raises ValueError if the ranks read different inputs."""
    sources = [earlier, *records]
    if len({source["inputs"] for source in sources if "inputs" in source}) > 1:
        raise ValueError("the ranks read different inputs")
    merged = {key: value for source in sources for key, value in source.items()}
    merged["elements"] = {name: size for source in sources for name, size in source.get("elements", {}).items()}
    activities = {}
    for record in records:
        if "doing" in record and failed_rank in (None, record["rank"]):  # the others may be behind it, or ahead
            activities[record["rank"]] = record["doing"]
    merged["doing"] = next((activity for activity in activities.values() if activity), earlier.get("doing"))
    return merged


def reached(earlier: tuple[str, ...], records: list[Record]) -> tuple[str, ...]:
    """The functions that any rank called, in this phase or an `earlier` one. All attempts share one copy of each."""
    functions = set(earlier)
    for record in records:
        for path, first_lines in record["functions"].items():
            functions.update(sys.intern(f"{path}:{line}") for line in first_lines)
    return tuple(functions)


def checks(records: Records, ranks: int) -> dict[str, Check]:
    """The checks that every rank recorded, and `replicas`: that their final weights have the same checksums."""
    merged = {}
    for (measure, step), parts in _from_every_rank(records["check"], ranks).items():
        broken = dict.fromkeys(name for part in parts for name in part["broken"])
        merged[measure] = Check(step, tuple(broken))
    by_rank = [record["tensors"] for record in records["checksums"]]
    if len(by_rank) == ranks:
        unequal = [name for name, value in by_rank[0].items() if any(other.get(name) != value for other in by_rank)]
        merged["replicas"] = Check(records["checksums"][0]["step"], tuple(unequal))
    return merged


def scalars(records: list[Record], ranks: int) -> tuple[dict[str, Trace], Check | None]:
    """The traces of single numbers, and the check that the ranks agree on those that they must."""
    points: dict[tuple[str, str], list[tuple[int, Any]]] = defaultdict(list)
    for record in records:
        for rule in _RULES:
            for measure, value in record.get(rule, {}).items():
                points[measure, rule].append((record["step"], value))
    if not points:
        return {}, None

    traces = {}
    first_disagreements = {}
    for (measure, rule), pairs in sorted(points.items()):
        trace, disagreement = _scalar_trace(np.array(pairs, dtype=np.float64), rule, ranks)
        if trace.steps:
            traces[measure] = trace
        if disagreement is not None:
            first_disagreements[measure] = disagreement
    last_step = max([1, *(trace.steps[-1] for trace in traces.values())])
    return traces, Check(min(first_disagreements.values(), default=last_step), tuple(first_disagreements))


def curves(records: list[Record]) -> dict[str, Trace]:
    """The traces that were recorded whole, from a log."""
    steps_of: dict[str, tuple[int, ...]] = {}  # most curves of a log have the same steps
    traces = {}
    for record in records:
        key = str(record["steps"])
        if key not in steps_of:
            steps_of[key] = _steps_of_a_curve(record["steps"])
        steps = steps_of[key]
        values = np.frombuffer(binascii.a2b_base64(record["values"]), "<f8")
        traces[record["measure"]] = Trace(steps, SCALAR, values.reshape(len(steps), 1, 1))
    return traces


def tensors(records: list[Record], ranks: int) -> dict[str, Trace]:
    """The traces of fingerprints. Each rank has recorded its own share of the tensors."""
    by_measure: dict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
    for (measure, step), parts in sorted(_from_every_rank(records, ranks).items()):
        if merged := {name: numbers for part in parts for name, numbers in part["tensors"].items()}:
            by_measure[measure][step] = merged
    traces = {}
    for measure, by_step in by_measure.items():
        names = sorted(set.intersection(*(set(by_name) for by_name in by_step.values())))
        values = np.array([[by_name[name] for name in names] for by_name in by_step.values()], dtype=np.float64)
        traces[measure] = Trace(tuple(by_step), tuple(names), values)
    return traces


def modules(records: list[Record], ranks: int, resumed: bool) -> dict[int, TracedStep]:
    """The traced steps that every rank recorded, before a resume or after it."""
    by_step: dict[int, TracedStep] = defaultdict(list)
    for record in records:
        if record["resumed"] == resumed:
            points = {ModulePoint(*row[:3]): np.array(row[3:], dtype=np.float64) for row in record["points"]}
            by_step[record["step"]].append(points)
    return {step: by_rank for step, by_rank in sorted(by_step.items()) if len(by_rank) == ranks}


def _steps_of_a_curve(stored: list[int] | str) -> tuple[int, ...]:
    if isinstance(stored, list):
        return tuple(range(*stored))
    return tuple(np.frombuffer(binascii.a2b_base64(stored), "<i8").tolist())


def _scalar_trace(points: Array, rule: str, ranks: int) -> tuple[Trace, int | None]:
    """From rows of a step and a rank's value: the trace, and the first step at which `same` values differ."""
    step_of_each, parts = points[np.argsort(points[:, 0], kind="stable")].T
    steps, starts, counts = np.unique(step_of_each.astype(int), return_index=True, return_counts=True)
    disagreement = None
    with np.errstate(invalid="ignore"):  # each of these passes NaN on
        if rule == "mean":
            values = np.add.reduceat(parts, starts) / ranks
        elif rule == "sum":
            values = np.add.reduceat(parts, starts)
        elif rule == "squares":
            values = np.sqrt(np.add.reduceat(parts, starts))
        else:
            values = np.maximum.reduceat(parts, starts)
        if rule == "same":
            differing = steps[values - np.minimum.reduceat(parts, starts) > _RANKS_AGREE_WITHIN * np.abs(values)]
            disagreement = int(differing[0]) if differing.size else None
    if rule in ("mean", "squares"):
        complete = counts == ranks
        steps = steps[complete]
        values = values[complete]
    return Trace(_shared(tuple(steps.tolist())), SCALAR, values.reshape(-1, 1, 1)), disagreement


@functools.lru_cache(maxsize=256)
def _shared(steps: tuple[int, ...]) -> tuple[int, ...]:
    """One copy for all traces. A long run's steps would take five times the memory of its values."""
    return steps


def _from_every_rank(records: list[Record], ranks: int) -> dict[tuple[str, int], list[Record]]:
    by_measure_and_step = defaultdict(list)
    for record in records:
        by_measure_and_step[record["measure"], record["step"]].append(record)
    return {key: parts for key, parts in by_measure_and_step.items() if len(parts) == ranks}
