"""Slurm's states, reasons and log lines, in our terms."""

from __future__ import annotations

import re
from dataclasses import dataclass

from runner.launch import exit_diagnosis
from runner.launch.interface import JobStatus
from runner.launch.jobs import Job
from runner.launch.slurm import agent
from runner.store.job_exit import Cause, JobExit

SQUEUE_FORMAT = "--format=%i|%j|%T|%N|%r"
SACCT_FORMAT = "--format=JobID,JobName,State,NodeList,Reason"

_FINAL: dict[str, Cause | None] = {
    "COMPLETED": None,
    "FAILED": None,
    "CANCELLED": "cancelled",
    "TIMEOUT": "time_limit",
    "DEADLINE": "time_limit",
    "PREEMPTED": "preempted",  # one that is to run again goes straight back to PENDING
    "NODE_FAIL": "node_failure",
    "BOOT_FAIL": "node_failure",
    "OUT_OF_MEMORY": "out_of_memory",
}
_AT_WORK = ("RUNNING", "COMPLETING", "CONFIGURING", "SIGNALING", "STAGE_OUT")
# What slurmstepd writes into a job's log, which outlasts the controller's memory and needs no accounting.
_IN_THE_LOG: dict[str, Cause] = {
    "DUE TO TIME LIMIT": "time_limit",
    "DUE TO PREEMPTION": "preempted",
    "DUE TO NODE FAILURE": "node_failure",
    "Detected [0-9]+ oom[-_]kill": "out_of_memory",
    "DUE TO JOB REQUEUE": "requeued",
    r"JOB \d+ ON \S+ CANCELLED AT \S+ \*": "cancelled",
}
# Not PartitionNodeLimit, which Slurm also gives while nodes are down, nor InvalidAccount, which can pass.
_NEVER = {
    r"PartitionTimeLimit|MaxWall": "it asks for more time than is allowed. Lower site.slurm.time_limit",
    r"(QOS|Assoc)Max\w*Per(Job|Node)|QOSMin": "its size is outside the limits. Change the sweep's nodes or the QOS",
    r"BadConstraints|PartitionConfig": "no node of the partition fits it. Check site.slurm",
    r"AccountNotAllowed": "its account is not allowed. Check site.slurm.account",
    r"InvalidQOS|QOSNotAllowed": "its QOS is not allowed. Check site.slurm.qos",
    r"DependencyNeverSatisfied": "a job that it waits for is gone. Repeat the command",
    r"(launch|setup).failed.requeued.held": "it failed to launch, and Slurm has held it. Ask the administrators",
}
_NO_SHARED_FOLDER = "the nodes cannot see {root}. Set out= to a folder on a file system that they share"


@dataclass(frozen=True)
class Row:
    id: str
    name: str
    state: str
    nodes: str
    reason: str

    @property
    def is_final(self) -> bool:
        return self.state in _FINAL


def rows(listing: str) -> list[Row]:
    fields = [line.strip().split("|", 4) for line in listing.splitlines() if line.count("|") >= 4]
    return [Row(id, name, state.partition(" ")[0], nodes, reason) for id, name, state, nodes, reason in fields]


def of_a_live_job(row: Row) -> JobStatus:
    if row.state in _AT_WORK:
        return JobStatus("running", row.id, f"on {row.nodes}" if row.nodes else "")
    reason = row.state.lower() if row.state != "PENDING" else "" if row.reason == "None" else row.reason
    for pattern, meaning in _NEVER.items():
        if re.search(pattern, reason):
            return JobStatus("queued", row.id, job_exit=JobExit(cause="impossible", detail=f"{meaning} ({reason})"))
    return JobStatus("queued", row.id, reason)


def of_an_ended_job(job: Job, state: str | None) -> JobExit:
    """`state` is None once Slurm has forgotten the job."""
    batch_logs = list(job.folder.glob("*.out"))
    said = "\n".join(map(exit_diagnosis.tail, (job.folder.glob("*.log"), batch_logs)))
    if "couldn't chdir" in said or (state == "FAILED" and not batch_logs):
        return JobExit(cause="impossible", detail=_NO_SHARED_FOLDER.format(root=job.root))
    events = [(one.start(), cause) for pattern, cause in _IN_THE_LOG.items() for one in re.finditer(pattern, said)]
    at, logged = max(events, default=(-1, None))
    restarted, stated = said.rfind(agent.RESTARTED) > at, _FINAL.get(state or "")
    if restarted and stated is None:
        return JobExit(cause=logged or "requeued", detail="Slurm started it again")
    if cause := logged if stated in (None, "cancelled") and logged and not restarted else stated:
        return JobExit(cause=cause)
    if state is None and not any(job.folder.glob("*_result.pkl")):  # which submitit writes last
        return JobExit(cause="unknown")
    return exit_diagnosis.exit_of_finished_job(job)
