"""Merges the records of a phase's ranks into traces, checks and facts."""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from typing import Any

import numpy as np

from runner.protocol.module_points import ModulePoint
from runner.store.attempt import Check, ProfileEntry, Trace, TracedStep

Record = dict[str, Any]
Records = dict[str, list[Record]]  # by kind, from every rank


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
            functions.update(_functions_at(path, tuple(first_lines)))
    return tuple(functions)


@functools.lru_cache(maxsize=4096)
def _functions_at(path: str, first_lines: tuple[int, ...]) -> tuple[str, ...]:
    return tuple(sys.intern(f"{path}:{line}") for line in first_lines)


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


def profile(records: list[Record], ranks: int) -> dict[str, dict[str, ProfileEntry]]:
    """By kind and name, the mean over the ranks."""
    merged: dict[str, dict[str, ProfileEntry]] = {}
    for record in records:
        entries = merged.setdefault(record["of"], {})
        for name, (calls, seconds, caller) in record["entries"].items():
            so_far = entries.get(name, ProfileEntry(caller=caller))
            entries[name] = ProfileEntry(so_far.calls + calls / ranks, so_far.seconds + seconds / ranks, so_far.caller)
    return merged


def _from_every_rank(records: list[Record], ranks: int) -> dict[tuple[str, int], list[Record]]:
    by_measure_and_step = defaultdict(list)
    for record in records:
        by_measure_and_step[record["measure"], record["step"]].append(record)
    return {key: parts for key, parts in by_measure_and_step.items() if len(parts) == ranks}
