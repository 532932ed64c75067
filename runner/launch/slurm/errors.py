"""Tells from Slurm's error messages whether a rejected job is worth submitting again."""

from __future__ import annotations

import re

from runner.launch.jobs import Job
from runner.launch.slurm.client import SlurmError

# Slurm's sentence about "accounting/QOS policy" is not matched, because it is also given for size limits.
_QUEUE_FULL = re.compile(r"SubmitJob|temporarily un|Required node not available|Requested nodes are busy", re.I)
_NO_ANSWER = re.compile(r"Unable to contact|timed out", re.I)


def is_queue_full(message: str) -> bool:
    """Tell whether Slurm rejected a job only because it has no room now."""
    return bool(_QUEUE_FULL.search(message))


def is_unanswered(message: str) -> bool:
    """Tell whether a command got no answer from slurmctld."""
    return bool(_NO_ANSWER.search(message))


def rejection_message(job: Job, error: SlurmError) -> str:
    """Explain a rejection that waiting will not fix. The caller adds the final full stop."""
    return (
        f"Slurm refuses a job of {job.nodes} x {job.procs_per_node} ranks: {error}. Check site.slurm against what the "
        "cluster allows; `plan --scripts` shows what is asked for"
    )
