"""Runs Slurm's commands, free of the variables that would change what they do."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Collection

from runner.errors import UsageError

# Defaults such as SQUEUE_PARTITION would hide our jobs, and a surrounding job's shape would leak into them.
_MEDDLING = ("SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_", "SUBMITIT_")
_NEEDED = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_USERS_DEFAULTS = ("account", "partition", "qos", "constraint", "reservation", "wckey")
_TIMEOUT_S = 120


class SlurmError(Exception):
    """Slurm's own words."""


def environment(set_by_script: Collection[str] = ()) -> dict[str, str]:
    """A default such as SBATCH_ACCOUNT stands unless the site file sets the same, which it would override."""
    kept = {*_NEEDED, *(f"SBATCH_{name.upper()}" for name in _USERS_DEFAULTS if name not in set_by_script)}
    return {name: value for name, value in os.environ.items() if name in kept or not name.startswith(_MEDDLING)}


def require(program: str) -> None:
    if not shutil.which(program):
        raise UsageError(
            f"This needs Slurm's {program}, which is not on the PATH. Run it on the cluster's login node, or load "
            "Slurm's module. launcher=local runs a sweep without a cluster."
        )


def ask(*command: str, script: str = "", set_by_script: Collection[str] = ()) -> str:
    try:
        done = subprocess.run(
            command,
            input=script,
            env=environment(set_by_script),
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(str(error)) from None
    if done.returncode:
        raise SlurmError(in_one_line(done.stderr))
    return done.stdout


def in_one_line(stderr: str) -> str:
    return "; ".join(line.rpartition("error: ")[2].strip() for line in stderr.splitlines() if line.strip())
