"""Runs Slurm's commands, without the environment variables that would change what they do."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Collection

from runner.errors import UsageError

# Defaults such as SQUEUE_PARTITION would hide our jobs, and a surrounding job's shape would leak into them.
_DROPPED_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_", "SUBMITIT_")
_NEEDED = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_USERS_DEFAULTS = ("account", "partition", "qos", "constraint", "reservation", "wckey")
_TIMEOUT_S = 120


class SlurmError(Exception):
    """A Slurm command failed. The message is Slurm's own."""


def environment(set_by_script: Collection[str] = ()) -> dict[str, str]:
    """Build the environment for a Slurm command.

    A user's default such as SBATCH_ACCOUNT is kept unless the script sets the same option, since the variable would
    override the script.
    """
    kept = {*_NEEDED, *(f"SBATCH_{name.upper()}" for name in _USERS_DEFAULTS if name not in set_by_script)}
    return {name: value for name, value in os.environ.items() if name in kept or not name.startswith(_DROPPED_PREFIXES)}


def require(program: str) -> None:
    """Raise UsageError if a Slurm program is not on the PATH."""
    if not shutil.which(program):
        raise UsageError(
            f"This needs Slurm's {program}, which is not on the PATH. Run it on the cluster's login node, or load "
            "Slurm's module. launcher=local runs a sweep without a cluster."
        )


def run(*command: str, script: str = "", set_by_script: Collection[str] = ()) -> str:
    """Run a Slurm command with `script` as its input, and return its output. Raises SlurmError if it fails."""
    try:
        result = subprocess.run(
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
    if result.returncode:
        raise SlurmError(in_one_line(result.stderr))
    return result.stdout


def in_one_line(stderr: str) -> str:
    """Join Slurm's error output into one line, without prefixes such as "sbatch: error: "."""
    return "; ".join(line.rpartition("error: ")[2].strip() for line in stderr.splitlines() if line.strip())
