"""Reads attempts back. What is missing, cut short or another attempt's makes an attempt `lost`, never a good one."""

from __future__ import annotations

import json
import typing
import zlib
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from runner.protocol.files import has_entry
from runner.protocol.input_facts import is_whole
from runner.protocol.layout import RESULT_FILE, phase_folder, records_file
from runner.protocol.messages import Result, Status
from runner.store import formats, merging, probed, scalars
from runner.store.attempt import Attempt, Evidence
from runner.store.folder import AttemptId, AttemptSpec, RunFolder
from runner.store.job_exit import JobExit
from runner.store.merging import Records

CUT_OFF = "its job"  # begins the summary of an attempt that ended with its job
DAMAGED = "its records are damaged"
FOREIGN = f"{DAMAGED} (they belong to another run, stack or task)"


class Collector:
    """Reads a run's attempts. It remembers the finished ones, so that each round reads only what is new."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._finished: dict[Path, Attempt] = {}

    def attempt(self, folder: Path) -> Attempt:
        """The attempt in that folder."""
        attempt = self._finished.get(folder) or read_attempt(
            folder, self._run.seal(*AttemptId.of(folder).stack_and_task)
        )
        if attempt.status != "lost":
            self._finished[folder] = attempt
        return attempt

    def evidence(self) -> Evidence:
        """All that the run has stored."""
        attempts = defaultdict(list)
        for folder in self._run.attempt_folders():
            attempt = self.attempt(folder)
            attempts[attempt.stack, attempt.task].append(attempt)
        inputs = self._run.input_facts()
        return Evidence(
            dict(attempts), inputs, frozenset(name for name in inputs if not is_whole(self._run.path / name))
        )


def read_attempt(folder: Path, seal: str = "") -> Attempt:
    """Reads and checks one attempt's files. With a `seal`, its `task.json` must have the same."""
    stack, task, number = AttemptId.of(folder)
    attempt = Attempt(stack, task, number, "lost")
    try:
        attempt_spec = AttemptSpec.read(folder)
        if seal and attempt_spec.seal != seal:
            return replace(attempt, summary=FOREIGN)
        attempt = replace(attempt, confirms=attempt_spec.confirms, interleaved=attempt_spec.interleaved)
        result = _result(folder, attempt_spec)
        how_it_ended = {key: getattr(result, key) for key in ("status", "summary", "rank", "traceback", "seconds")}
        attempt = replace(attempt, cold=attempt_spec.cold, note=attempt_spec.note, job=attempt_spec.job, **how_it_ended)
        for phase, ranks in enumerate(attempt_spec.ranks, start=1):
            records = _records(phase_folder(folder, phase), attempt_spec.token, ranks)
            attempt = _with_probes(_with_phase(attempt, records, ranks), records)
        if attempt_spec.reused_from:  # another day's times say nothing of today's
            traces = {name: trace for name, trace in attempt.traces.items() if not name.endswith("_time")}
            attempt = replace(attempt, traces=traces, reused_from=attempt_spec.reused_from)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        summary = f"{DAMAGED} ({type(error).__name__}: {error})"
        return Attempt(stack, task, number, "lost", summary, confirms=attempt.confirms, had_failed=_failed(folder))
    return attempt


def _failed(folder: Path) -> bool:
    try:
        return formats.load(folder / RESULT_FILE).get("status") in ("crash", "hang")
    except (OSError, ValueError):
        return False


def _with_phase(attempt: Attempt, records: Records, ranks: int) -> Attempt:
    of_numbers, disagreements = scalars.merge(records, ranks)
    checksums = [record["tensors"] for record in records["checksums"]]
    checks = attempt.checks | merging.checks(records, ranks)
    if disagreements is not None and (disagreements.broken or "rank_values" not in checks):
        checks["rank_values"] = disagreements
    attempt = replace(
        attempt,
        facts=merging.facts(attempt.facts, records["facts"], attempt.rank),
        traces=attempt.traces
        | of_numbers
        | scalars.curves(records["curve"])
        | merging.tensors(records["tensors"], ranks),
        checks=checks,
        checksums=checksums[0] if checksums else attempt.checksums,
        reached=merging.reached(attempt.reached, records["reach"]),
        modules=attempt.modules | merging.modules(records["modules"], ranks, resumed=False),
        resumed_modules=merging.modules(records["modules"], ranks, resumed=True),
        profile=attempt.profile | merging.profile(records["profile"], ranks),
        rank_facts=attempt.rank_facts or tuple(records["seat"]),
        failed_probes=attempt.failed_probes
        | {failure["probe"]: failure["reason"] for failure in records["probe_failed"]},
    )
    failed = Counter(record["probe"] for record in records["probe_failed"])
    if attempt.status in ("crash", "hang") and (on_some_ranks := [name for name in failed if failed[name] < ranks]):
        # That leaves the ranks in different collectives, so whatever followed is our doing.
        summary = f"the {on_some_ranks[0]} probe failed on some ranks only ({attempt.failed_probes[on_some_ranks[0]]})"
        return replace(attempt, status="worker_fault", summary=summary)
    if attempt.status == "ok" and len(records["end"]) != ranks:
        return replace(attempt, status="lost", summary="a rank's records are missing or cut short")
    return attempt


def _with_probes(attempt: Attempt, records: Records) -> Attempt:
    """Adds what the processes of a user's command recorded. Its status is `lost` if they did not record to the end."""
    notes = {kind: value for record in records["probe_notes"] for kind, value in record["notes"].items()}
    if notes:
        attempt = replace(attempt, facts=attempt.facts | {"probe_notes": notes})
    resumes = any(process["resumed"] for process in records["probed"])
    if not records["probed"] or (resumes and attempt.probed is None):
        return attempt
    training = probed.first_training(records["probed"])
    inside = attempt.probed or replace(attempt, facts={}, traces={}, checks={}, rank_facts=())
    inside = _with_phase(inside, training.records, training.ranks)
    if not resumes:
        final = {
            name: sums for record in training.records["final_weights"] for name, sums in record["checksums"].items()
        }
        more = {"final_weights": final, "other_trainings": training.others, "has_copies": training.has_copies}
        inside = replace(inside, facts=inside.facts | more)
    if inside.status == "worker_fault":
        attempt = replace(attempt, status=inside.status, summary=inside.summary)
    return replace(attempt, probed=inside)


def _result(folder: Path, attempt_spec: AttemptSpec) -> Result:
    if not has_entry(folder, RESULT_FILE):
        job_exit = JobExit.read(folder.parents[3] / attempt_spec.job) if attempt_spec.job else None
        cut_off = job_exit and job_exit.cause != "finished"
        return Result(attempt_spec.token, "lost", f"{CUT_OFF} {job_exit}" if cut_off else "it has no result")
    result = Result(**formats.load(folder / RESULT_FILE))
    if result.token != attempt_spec.token or result.status not in typing.get_args(Status):
        raise ValueError(f"{RESULT_FILE} belongs to another attempt")
    return result


def _records(folder: Path, token: str, ranks: int) -> Records:
    records: Records = defaultdict(list)
    for rank in range(ranks):
        path = records_file(folder, rank)
        content = path.read_bytes() if path.exists() else b""
        *lines, unfinished = content.split(b"\n")
        rows = [json.loads(line) for line in lines]
        if rows and (formats.checked(rows[0], path).get("token"), rows[0].get("rank")) != (token, rank):
            raise ValueError(f"{path.name} belongs to another attempt")
        if rows and rows[-1]["kind"] == "end":
            checksum = zlib.crc32(memoryview(content)[: -len(lines[-1]) - 1 - len(unfinished)])
            if (rows[-1]["records"], rows[-1].get("crc32", checksum)) != (len(rows) - 1, checksum):
                raise ValueError(f"{path.name} has changed since it was written")
        for row in rows:
            row["rank"] = rank
            records[row["kind"]].append(row)
    return records
