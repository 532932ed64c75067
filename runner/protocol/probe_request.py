"""What the worker asks of the probes in a user's own processes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

VARIABLE = "QUALIFY_PROBES"  # holds the request, as JSON
RECORDS_SUFFIX = ".jsonl"
NOTES_SUFFIX = ".notes"  # JSON Lines too: what a process saved, and why it has no probes


@dataclass(frozen=True)
class ProbeRequest:
    """One for each start of the command. Every Python process that it starts gets the same."""

    package: str  # the folder of the worker's package
    folder: str  # where each process that trains writes its records
    scratch: str
    seed: int  # for a job that sets none
    first_step: int = 0  # the step of the checkpoint that the job resumes from
    last_step: int | None = None  # the job is ended after it
    noise_seed: int = 0  # above 0, the job is made to round differently
    timed_steps: int = 0  # above 0, it is a timed run
    profiled: bool = False  # the timed run is profiled, and not timed
    interleaving: dict[str, Any] | None = None  # the fields of `Interleaving`, with absolute paths
    will_resume: bool = False
    as_production: bool = False  # after the first step, the probes never wait for the device
    traced_steps: list[int] = field(default_factory=list)  # these two are as in `TrainingSpec`
    old_settings: dict[str, Any] = field(default_factory=dict)
