"""Reads attempts back. What is missing, cut short or another attempt's makes an attempt `lost`, never a good one."""

from __future__ import annotations

import functools
import json
import typing
import zlib
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from runner.protocol.files import has_entry
from runner.protocol.input_facts import is_whole
from runner.protocol.layout import RESULT_FILE, phase_folder, records_file
from runner.protocol.messages import Result, Status
from runner.store import formats
from runner.store.attempt import SCALAR, Attempt, Check, Evidence, Trace
from runner.store.folder import AttemptSpec, RunFolder
from runner.store.job_exit import JobExit

Records = dict[str, list[dict[str, Any]]]  # by kind, from every rank

CUT_OFF = "its job"  # begins the summary of an attempt that ended with its job
DAMAGED = "its records are damaged"
FOREIGN = f"{DAMAGED} (they belong to another run, stack or task)"

# How a value recorded by each rank becomes one value. `mean` and `squares` need every rank's part.
_RULES = ("mean", "squares", "same", "most")
_RANKS_AGREE_WITHIN = 1e-6


class Collector:
    """Remembers finished attempts, so that each round reads only what is new."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._finished: dict[Path, Attempt] = {}

    def attempt(self, folder: Path) -> Attempt:
        attempt = self._finished.get(folder) or read_attempt(folder, self._run.seal(*folder.parts[-3:-1]))
        if attempt.status != "lost":
            self._finished[folder] = attempt
        return attempt

    def evidence(self) -> Evidence:
        attempts = defaultdict(list)
        for folder in self._run.attempt_folders():
            attempt = self.attempt(folder)
            attempts[attempt.stack, attempt.task].append(attempt)
        inputs = self._run.input_facts()
        return Evidence(dict(attempts), inputs, frozenset(one for one in inputs if not is_whole(self._run.path / one)))


def read_attempt(folder: Path, seal: str = "") -> Attempt:
    stack, task, number = folder.parts[-3:]
    attempt = Attempt(stack, task, int(number), "lost")
    try:
        attempt_spec = AttemptSpec.read(folder)
        if seal and attempt_spec.seal != seal:
            return replace(attempt, summary=FOREIGN)
        attempt = replace(attempt, confirms=attempt_spec.confirms)
        result = _result(folder, attempt_spec)
        ending = {key: getattr(result, key) for key in ("status", "summary", "rank", "traceback", "seconds")}
        attempt = replace(attempt, cold=attempt_spec.cold, note=attempt_spec.note, job=attempt_spec.job, **ending)
        for phase, ranks in enumerate(attempt_spec.ranks, start=1):
            attempt = _with_phase(attempt, _records(phase_folder(folder, phase), attempt_spec.token, ranks), ranks)
        if attempt_spec.reused_from:  # another day's times say nothing of today's
            traces = {name: trace for name, trace in attempt.traces.items() if not name.endswith("_time")}
            attempt = replace(attempt, traces=traces, reused_from=attempt_spec.reused_from)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        summary = f"{DAMAGED} ({type(error).__name__}: {error})"
        return Attempt(stack, task, int(number), "lost", summary, confirms=attempt.confirms, had_failed=_failed(folder))
    return attempt


def _failed(folder: Path) -> bool:
    try:
        return formats.load(folder / RESULT_FILE).get("status") in ("crash", "hang")
    except (OSError, ValueError):
        return False


def _with_phase(attempt: Attempt, records: Records, ranks: int) -> Attempt:
    scalars, disagreements = _scalars(records["values"], ranks)
    checksums = [record["tensors"] for record in records["checksums"]]
    checks = attempt.checks | _checks(records, ranks)
    if disagreements is not None and (disagreements.broken or "rank_values" not in checks):
        checks["rank_values"] = disagreements
    attempt = replace(
        attempt,
        facts=_facts(attempt.facts, records["facts"], attempt.rank),
        traces=attempt.traces | scalars | _tensors(records["tensors"], ranks),
        checks=checks,
        checksums=checksums[0] if checksums else attempt.checksums,
        rank_facts=attempt.rank_facts or tuple(records["seat"]),
        failed_probes=attempt.failed_probes | {one["probe"]: one["reason"] for one in records["probe_failed"]},
    )
    failed = Counter(record["probe"] for record in records["probe_failed"])
    if attempt.status in ("crash", "hang") and (lone := [name for name in failed if failed[name] < ranks]):
        # That leaves the ranks in different collectives, so whatever followed is our doing.
        summary = f"the {lone[0]} probe failed on some ranks only ({attempt.failed_probes[lone[0]]})"
        return replace(attempt, status="worker_fault", summary=summary)
    if attempt.status == "ok" and len(records["end"]) != ranks:
        return replace(attempt, status="lost", summary="a rank's records are missing or cut short")
    return attempt


def _result(folder: Path, attempt_spec: AttemptSpec) -> Result:
    if not has_entry(folder, RESULT_FILE):
        ending = JobExit.read(folder.parents[3] / attempt_spec.job) if attempt_spec.job else None
        cut_off = ending and ending.cause != "finished"
        return Result(attempt_spec.token, "lost", f"{CUT_OFF} {ending}" if cut_off else "it has no result")
    result = Result(**formats.load(folder / RESULT_FILE))
    if result.token != attempt_spec.token or result.status not in typing.get_args(Status):
        raise ValueError(f"{RESULT_FILE} belongs to another attempt")
    return result


def _records(folder: Path, token: str, ranks: int) -> Records:
    records: Records = defaultdict(list)
    for rank in range(ranks):
        path = records_file(folder, rank)
        *lines, _unfinished = path.read_bytes().split(b"\n") if path.exists() else [b""]
        rows = [json.loads(line) for line in lines]
        if rows and (formats.checked(rows[0], path).get("token"), rows[0].get("rank")) != (token, rank):
            raise ValueError(f"{path.name} belongs to another attempt")
        if rows and rows[-1]["kind"] == "end":
            checksum = zlib.crc32(b"\n".join([*lines[:-1], b""]))
            if (rows[-1]["records"], rows[-1].get("crc32", checksum)) != (len(rows) - 1, checksum):
                raise ValueError(f"{path.name} has changed since it was written")
        for row in rows:
            row["rank"] = rank
            records[row["kind"]].append(row)
    return records


def _facts(earlier: dict[str, Any], records: list[dict[str, Any]], blamed: int | None) -> dict[str, Any]:
    if len({record["inputs"] for record in (earlier, *records) if "inputs" in record}) > 1:
        raise ValueError("the ranks read different inputs")
    facts = earlier | {key: value for record in records for key, value in record.items()}
    facts["elements"] = {name: size for one in (earlier, *records) for name, size in one.get("elements", {}).items()}
    # The other ranks may be behind or ahead of the one that failed.
    last_doing = {one["rank"]: one["doing"] for one in records if "doing" in one and blamed in (None, one["rank"])}
    return facts | {"doing": next(filter(None, last_doing.values()), earlier.get("doing"))}


def _checks(records: Records, ranks: int) -> dict[str, Check]:
    checks = {
        measure: Check(step, tuple(dict.fromkeys(name for part in parts for name in part["broken"])))
        for (measure, step), parts in _from_every_rank(records["check"], ranks).items()
    }
    checksums = [record["tensors"] for record in records["checksums"]]
    if len(checksums) == ranks:
        unlike = tuple(name for name, one in checksums[0].items() if any(one != other.get(name) for other in checksums))
        checks["replicas"] = Check(records["checksums"][0]["step"], unlike)
    return checks


def _scalars(records: list[dict[str, Any]], ranks: int) -> tuple[dict[str, Trace], Check | None]:
    columns: dict[tuple[str, str], list[tuple[int, Any]]] = defaultdict(list)
    for record in records:
        for rule in _RULES:
            for measure, value in record.get(rule, {}).items():
                columns[measure, rule].append((record["step"], value))
    traces, apart, last = {}, {}, 1
    for (measure, rule), pairs in sorted(columns.items()):
        table = np.array(pairs, dtype=np.float64)
        at, parts = table[np.argsort(table[:, 0], kind="stable")].T
        steps, starts, counts = np.unique(at.astype(int), return_index=True, return_counts=True)
        with np.errstate(invalid="ignore"):  # each of these passes NaN on
            total, low, high = (ufunc.reduceat(parts, starts) for ufunc in (np.add, np.minimum, np.maximum))
            values = total / ranks if rule == "mean" else np.sqrt(total) if rule == "squares" else high
            if rule == "same" and (unlike := steps[high - low > _RANKS_AGREE_WITHIN * np.abs(high)]).size:
                apart[measure] = int(unlike[0])
        if (whole := (counts == ranks) | (rule in ("same", "most"))).any():
            traces[measure] = Trace(_shared(tuple(steps[whole].tolist())), SCALAR, values[whole].reshape(-1, 1, 1))
            last = max(last, traces[measure].steps[-1])
    return traces, Check(min(apart.values(), default=last), tuple(apart)) if columns else None


@functools.lru_cache(maxsize=256)
def _shared(steps: tuple[int, ...]) -> tuple[int, ...]:
    """One copy for all traces. A long run's steps would take five times the memory of its values."""
    return steps


def _tensors(records: list[dict[str, Any]], ranks: int) -> dict[str, Trace]:
    by_measure: dict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
    for (measure, step), parts in sorted(_from_every_rank(records, ranks).items()):
        if merged := {name: numbers for part in parts for name, numbers in part["tensors"].items()}:
            by_measure[measure][step] = merged
    traces = {}
    for measure, by_step in by_measure.items():
        names = sorted(set.intersection(*(set(tensors) for tensors in by_step.values())))
        values = np.array([[tensors[name] for name in names] for tensors in by_step.values()], dtype=np.float64)
        traces[measure] = Trace(tuple(by_step), tuple(names), values)
    return traces


def _from_every_rank(records: list[dict[str, Any]], ranks: int) -> dict[tuple[str, int], list[dict[str, Any]]]:
    parts = defaultdict(list)
    for record in records:
        parts[record["measure"], record["step"]].append(record)
    return {key: found for key, found in parts.items() if len(found) == ranks}
