"""Translates Slurm's states, pending reasons and log lines into a JobStatus or a JobExit."""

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

_CAUSE_BY_FINAL_STATE: dict[str, Cause | None] = {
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
_RUNNING_STATES = ("RUNNING", "COMPLETING", "CONFIGURING", "SIGNALING", "STAGE_OUT")
_WAITING_STATES = ("PENDING", "REQUEUE_HOLD")  # those whose reason says why
# What slurmstepd writes into a job's log, which is still there when Slurm has forgotten the job.
_CAUSE_BY_LOG_PATTERN: dict[str, Cause] = {
    "DUE TO TIME LIMIT": "time_limit",
    "DUE TO PREEMPTION": "preempted",
    "DUE TO NODE FAILURE": "node_failure",
    "Detected [0-9]+ oom[-_]kill": "out_of_memory",
    "DUE TO JOB REQUEUE": "requeued",
    r"JOB \d+ ON \S+ CANCELLED AT \S+ (\*|DUE to SIGNAL)": "cancelled",  # the second form is from Slurm 25.05
}
# Pending reasons that waiting cannot fix. PartitionNodeLimit is not one, since Slurm also gives it while nodes are
# down. Nor is InvalidAccount, which can be temporary.
_PERMANENT_REASONS = {
    r"PartitionTimeLimit|MaxWall": "it asks for more time than is allowed. Lower site.slurm.time_limit",
    r"(QOS|Assoc)Max\w*Per(Job|Node)|QOSMin": "its size is outside the limits. Change the sweep's nodes or the QOS",
    r"BadConstraints|PartitionConfig": "no node of the partition fits it. Check site.slurm",
    r"AccountNotAllowed": "its account is not allowed. Check site.slurm.account",
    r"InvalidQOS|QOSNotAllowed": "its QOS is not allowed. Check site.slurm.qos",
    r"DependencyNeverSatisfied": "a job that it waits for is gone. Repeat the command",
    r"requeued.held|JobHoldMaxRequeue": "it failed to launch, and Slurm has held it. Ask the administrators",
}
_NO_SHARED_FOLDER = "the nodes cannot see {root}. Set out= to a folder on a file system that they share"


@dataclass(frozen=True)
class Row:
    """One job in the output of squeue or sacct."""

    id: str
    name: str
    state: str
    nodes: str
    reason: str

    @property
    def is_final(self) -> bool:
        """Whether the job has ended for good."""
        return self.state in _CAUSE_BY_FINAL_STATE


def parse_rows(listing: str) -> list[Row]:
    """Parse output in SQUEUE_FORMAT or SACCT_FORMAT."""
    rows = []
    for line in listing.splitlines():
        if line.count("|") >= 4:
            slurm_id, name, state, nodes, reason = line.strip().split("|", 4)
            rows.append(Row(slurm_id, name, state.partition(" ")[0], nodes, reason))  # as in "CANCELLED by 1001"
    return rows


def status_of_live_job(row: Row) -> JobStatus:
    """Translate the row of a job that has not ended. If it can never start, the status has a `job_exit`."""
    if row.state in _RUNNING_STATES:
        return JobStatus("running", row.id, f"on {row.nodes}" if row.nodes else "")
    if row.state not in _WAITING_STATES:
        reason = row.state.lower()
    elif row.reason == "None":
        reason = ""
    else:
        reason = row.reason
    for pattern, meaning in _PERMANENT_REASONS.items():
        if re.search(pattern, reason):
            return JobStatus("queued", row.id, job_exit=JobExit(cause="impossible", detail=f"{meaning} ({reason})"))
    return JobStatus("queued", row.id, reason)


def exit_of_ended_job(job: Job, state: str | None) -> JobExit:
    """Work out why a job ended, from Slurm's final state and the logs. `state` is None if Slurm has forgotten it."""
    batch_logs = list(job.folder.glob("*.out"))
    log_text = exit_diagnosis.tail(job.folder.glob("*.log")) + "\n" + exit_diagnosis.tail(batch_logs)
    if "couldn't chdir" in log_text or (state == "FAILED" and not batch_logs):
        return JobExit(cause="impossible", detail=_NO_SHARED_FOLDER.format(root=job.root))

    position, logged_cause = _last_logged_cause(log_text)
    restarted = log_text.rfind(agent.RESTARTED) > position
    stated_cause = _CAUSE_BY_FINAL_STATE.get(state or "")
    if restarted and stated_cause is None:
        return JobExit(cause=logged_cause or "requeued", detail="Slurm started it again")
    # The log can be more exact than the state: a preempted job may show as CANCELLED.
    if logged_cause and not restarted and stated_cause in (None, "cancelled"):
        return JobExit(cause=logged_cause)
    if stated_cause:
        return JobExit(cause=stated_cause)
    if state is None and not any(job.folder.glob("*_result.pkl")):  # which submitit writes last
        return JobExit(cause="unknown")
    return exit_diagnosis.exit_of_finished_job(job)


def _last_logged_cause(log_text: str) -> tuple[int, Cause | None]:
    """Return the position and cause of slurmstepd's last message about an interruption, or (-1, None)."""
    events: list[tuple[int, Cause]] = []
    for pattern, cause in _CAUSE_BY_LOG_PATTERN.items():
        events += [(match.start(), cause) for match in re.finditer(pattern, log_text)]
    return max(events, default=(-1, None))
