"""What the Slurm cluster offers to a site, and whether a run's jobs could ever start on it."""

from __future__ import annotations

import functools
import os
import re
import shutil
from collections.abc import Collection

from runner.config.site import Slurm
from runner.errors import UsageError
from runner.formatting import listing
from runner.launch.jobs import Job
from runner.launch.slurm import client, errors, partitions, script
from runner.launch.slurm.client import SlurmError
from runner.launch.slurm.partitions import Partition


class SlurmCluster:
    """The limits of the site's partition. sinfo is asked once, when they are first needed."""

    def __init__(self, site: Slurm) -> None:
        self._site = site
        self._sinfo_error: str | None = None

    def gpus(self) -> int:
        """Count the GPUs of the partition's largest node. 0 on a machine without Slurm.

        Raises UsageError if it has only accelerators that cannot be used, so that no run lands on CPUs unasked.
        """
        self._require_an_answer()  # a Slurm that does not answer must not be taken for one without GPUs
        if self._partition is None:
            return 0
        if self._partition.other_accelerators and not any(self._partition.gpus):
            raise UsageError(
                f"The partition {self._partition.name} has {listing(self._partition.other_accelerators)}, and only "
                "NVIDIA and AMD GPUs can be used. Set site.slurm.partition to one that has those, or device=cpu to "
                "train on its CPUs."
            )
        return max(self._partition.gpus)

    @property
    def time_limit_minutes(self) -> float:
        """The lower of the site's and the partition's time limits."""
        if self._partition is None:
            return self._site.time_limit
        return min(self._site.time_limit, self._partition.minutes)

    @functools.cached_property
    def overlaps_steps(self) -> bool:
        """Before 22.05, `srun --overlap` shared a job's CPUs but not its memory or GPUs. False without Slurm."""
        try:
            version = re.search(r"(\d+)\.(\d+)", client.run("sinfo", "--version"))
        except SlurmError:
            return False
        return version is not None and (int(version[1]), int(version[2])) >= (22, 5)

    def check(self, jobs: Collection[Job]) -> None:
        """Raise UsageError if a job could never run. The longest job of each shape is tried with --test-only."""
        client.require("sbatch")
        self._require_an_answer()
        longest_by_shape = {(job.nodes, job.procs_per_node): job for job in sorted(jobs, key=lambda job: job.seconds)}
        for job in longest_by_shape.values():
            self._check_job(job)

    def _check_job(self, job: Job) -> None:
        options = script.options(job, self._site, self.time_limit_minutes, ())
        partitions.check_fit(job, self._site, self._partition, wants_gpus="gres" in options)
        text = script.text(job, self._site, self.time_limit_minutes)
        try:
            client.run("sbatch", "--test-only", script=text, set_by_script=options)
        except SlurmError as error:
            if not errors.is_queue_full(str(error)):
                raise UsageError(f"{errors.rejection_message(job, error)}.") from None

    @functools.cached_property
    def _partition(self) -> Partition | None:
        """None if there is no Slurm to ask, so that a plan can be made on any machine."""
        if not shutil.which("sinfo"):
            return None
        try:
            printed = client.run(*partitions.QUERY)
        except SlurmError as error:
            self._sinfo_error = str(error)
            return None
        return partitions.parse(printed, self._site, self._site.partition or os.environ.get("SBATCH_PARTITION"))

    def _require_an_answer(self) -> None:
        if self._partition is None and self._sinfo_error is not None:
            raise UsageError(f"Slurm does not answer ({self._sinfo_error}). Try again when `sinfo` works.")
