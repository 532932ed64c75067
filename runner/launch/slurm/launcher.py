"""Submits jobs as the site's limits allow, and follows them all with one query."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
import shutil
import time
from collections.abc import Collection, Sequence

from runner.config.site import Site
from runner.errors import UsageError
from runner.launch.interface import JobStatus
from runner.launch.jobs import Job
from runner.launch.poll_backoff import LEAST_GAP_S, PollBackoff
from runner.launch.slurm import agent, client, partitions, script, states
from runner.launch.slurm.client import SlurmError
from runner.launch.slurm.node_limiter import NodeLimiter
from runner.launch.slurm.output_wait import OutputWait
from runner.launch.slurm.partitions import Partition
from runner.store.folder import RunFolder
from runner.store.job_exit import JobExit

# Refusals that waiting mends. The sentence about accounting policy is no guide, since size limits share it.
_FULL = re.compile(r"SubmitJob|temporarily un|Required node not available|Requested nodes are busy", re.IGNORECASE)
_SILENT = re.compile(r"Unable to contact|timed out", re.IGNORECASE)
_OF_ITS_FILES = ("finished", "no_worker", "unknown")  # the endings that Slurm does not state
_LONGEST_GAP_S = 30.0
_CANCEL_WAIT_S = 60


class SlurmLauncher:
    queues = True

    def __init__(self, site: Site) -> None:
        self._site = site.slurm
        self._jobs: dict[str, Job] = {}
        self._statuses: dict[str, JobStatus] = {}
        self._held: dict[str, list[str]] = {}  # ours to submit, each with the jobs that it must wait for
        self._watched = False
        self._silence: str | None = None
        self._node_limiter = NodeLimiter(self._site.max_nodes)
        self._backoff, self._output_wait = PollBackoff(_LONGEST_GAP_S), OutputWait(self._site.late_files)

    def gpus(self) -> int:
        self._require_an_answer()  # a Slurm that does not answer must not pass for one without GPUs
        return max(self._partition.gpus) if self._partition else 0

    def time_limit_s(self) -> float:
        return 60 * self._minutes

    def check(self, jobs: Collection[Job]) -> None:
        client.require("sbatch")
        self._require_an_answer()
        for job in {(job.nodes, job.procs_per_node): job for job in sorted(jobs, key=lambda job: job.seconds)}.values():
            options = script.options(job, self._site, self._minutes, ())
            partitions.check_fit(job, self._site, self._partition, wants_gpus="gres" in options)
            try:
                client.ask("sbatch", "--test-only", script=self._script(job), set_by_script=options)
            except SlurmError as error:
                if not _FULL.search(str(error)):
                    raise UsageError(f"{_refusal(job, error)}.") from None

    def scripts(self, jobs: Sequence[Job]) -> list[str]:
        lanes, texts = NodeLimiter(self._site.max_nodes), []
        for job in jobs:
            text = self._script(job, [f"ID_OF_JOB_{name}" for name in lanes.place(job)])
            cpus = script.options(job, self._site, self._minutes, ()).get("cpus-per-task", 1)
            steps = "\n".join(
                shlex.join(agent.step(job, job_step, "FIRST_NODE", "PORT", cpus)) for job_step in job.job_steps
            )
            texts.append(f"{text}\n# That command runs these in turn:\n" + re.sub(r"(?m)^", "#   ", steps))
        return texts

    def submit(self, job: Job) -> None:
        self._jobs[job.name], self._held[job.name] = job, self._node_limiter.place(job)
        self._statuses[job.name] = JobStatus("held", detail="an earlier job is held")
        if len(self._held) == 1:
            self._release()

    def adopt(self, jobs: Sequence[Job], watched: bool) -> None:
        self._watched = watched
        for job in jobs:
            client.require("squeue")
            self._node_limiter.place(job)
            self._jobs[job.name] = job
            self._statuses[job.name] = JobStatus("queued", script.submitted_id(job) or "")

    def poll(self) -> dict[str, JobStatus]:
        if self._backoff.is_due():
            before = dict(self._statuses)
            self._query()
            self._release()
            self._backoff.asked(changed=self._statuses != before)
        return dict(self._statuses)

    def cancel(self, only: str | None = None) -> None:
        for name in [name for name in self._held if only in (None, name)]:
            self._statuses[name] = JobStatus("ended", job_exit=JobExit(cause="not_submitted"))
            del self._held[name]

        def ids() -> list[str]:
            self._query()
            return [id for name in self._live() if only in (None, name) and (id := self._statuses[name].id)]

        deadline = time.monotonic() + _CANCEL_WAIT_S
        if live := ids():
            try:
                client.ask("scancel", *live)
            except SlurmError as error:
                raise UsageError(f"The jobs were not cancelled ({error}). Try `scancel {' '.join(live)}`.") from None
            while ids() and time.monotonic() < deadline:
                time.sleep(LEAST_GAP_S)

    def close(self, run: RunFolder) -> None:
        """Slurm keeps nothing of a job that has ended."""

    @functools.cached_property
    def _partition(self) -> Partition | None:
        """None where there is no Slurm to ask, so that a plan can be made anywhere."""
        if not shutil.which("sinfo"):
            return None
        try:
            listing = client.ask(*partitions.QUERY)
        except SlurmError as error:
            self._silence = str(error)
            return None
        return partitions.parse(listing, self._site, self._site.partition or os.environ.get("SBATCH_PARTITION"))

    @property
    def _minutes(self) -> float:
        return min(self._site.time_limit, self._partition.minutes) if self._partition else self._site.time_limit

    def _require_an_answer(self) -> None:
        if self._partition is None and self._silence is not None:
            raise UsageError(f"Slurm does not answer ({self._silence}). Try again when `sinfo` works.")

    def _script(self, job: Job, after: Sequence[str] = ()) -> str:
        return script.text(job, self._site, self._minutes, after)

    def _live(self) -> list[str]:
        return [name for name, one in self._statuses.items() if one.state != "ended" and name not in self._held]

    def _release(self) -> None:
        for name, after in list(self._held.items()):
            live = self._live()
            if len(live) >= (self._site.max_jobs or len(live) + 1):
                self._statuses[name] = JobStatus("held", detail=f"site.slurm.max_jobs is {self._site.max_jobs}")
                return
            job, ids = self._jobs[name], [self._statuses[other].id for other in after if other in live]
            try:
                if _SILENT.search(self._statuses[name].detail):  # Slurm may have taken it, and not said so in time
                    client.ask("scancel", f"--name={job.label}", f"--user={os.getuid()}")
                self._statuses[name] = JobStatus("queued", script.submit(job, self._site, self._minutes, ids))
            except SlurmError as error:
                if _FULL.search(str(error)) or _SILENT.search(str(error)):
                    self._statuses[name] = JobStatus("held", detail=f"Slurm takes no more jobs for now ({error})")
                    return
                self._statuses[name] = JobStatus(
                    "ended", job_exit=JobExit(cause="impossible", detail=_refusal(job, error))
                )
            del self._held[name]
            self._backoff.asked(changed=True)

    def _query(self) -> None:
        """By name, since ids are reused, and since a controller can die before it has noted one."""
        if not (live := self._live()):
            return
        names = f"--name={','.join(self._jobs[name].label for name in live)}"
        try:
            rows = states.rows(client.ask("squeue", "--all", "--noheader", "--states=all", names, states.SQUEUE_FORMAT))
        except SlurmError as error:  # which must never read as the end of a job
            self._statuses |= {
                name: JobStatus(self._statuses[name].state, self._statuses[name].id, f"Slurm does not answer ({error})")
                for name in live
            }
            return
        known = {self._statuses[name].id for name in live} - {""}
        if forgotten := known - {row.id for row in rows}:
            with contextlib.suppress(SlurmError):  # a site without accounting
                wanted = ("--allocations", "--noheader", "--parsable2", f"--jobs={','.join(sorted(forgotten))}")
                rows += [row for row in states.rows(client.ask("sacct", *wanted, states.SACCT_FORMAT)) if row.is_final]
        for name in live:
            self._statuses[name] = self._status(self._jobs[name], self._statuses[name].id, rows)

    def _status(self, job: Job, id: str, rows: list[states.Row]) -> JobStatus:
        own = [row for row in rows if row.name == job.label and (row.id == id if id else not row.is_final)]
        if own and not own[0].is_final:
            return states.of_a_live_job(own[0])
        if not id:
            return JobStatus("held") if self._watched else JobStatus("ended", job_exit=JobExit(cause="not_submitted"))
        state = own[0].state if own else None
        job_exit = states.of_an_ended_job(job, state)
        seen_running = self._statuses[job.name].state == "running"
        forgotten = state is None and seen_running and job_exit.cause in _OF_ITS_FILES  # between two looks
        if (state == "COMPLETED" or forgotten) and self._output_wait.are_awaited(job, seen_running):
            self._backoff.hurry()
            return JobStatus("running", id, "it has ended, and its files have yet to appear here")
        return JobStatus("ended", id, job_exit=job_exit)


def _refusal(job: Job, error: SlurmError) -> str:
    return (
        f"Slurm refuses a job of {job.nodes} x {job.procs_per_node} ranks: {error}. Check site.slurm against what the "
        "cluster allows; `plan --scripts` shows what is asked for"
    )
