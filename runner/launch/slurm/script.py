"""A job's batch script, which submitit writes from the options given here."""

from __future__ import annotations

import contextlib
import io
import math
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from runner.config.record import digest
from runner.config.site import Slurm
from runner.errors import UsageError
from runner.launch.jobs import CPUS_A_PROC, Job
from runner.launch.slurm import agent, client
from runner.stacks import cache

_MARGIN = 4  # on an estimate; asking for less than the limit lets a job start sooner
_FEWEST_MINUTES = 15
_UNFIT = re.compile(r"[%\\'\"\x00-\x1f]")


class _Executor(submitit.SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        return 1  # so that a script can be shown on a machine without Slurm

    def text(self) -> str:
        return self._make_submission_file_text(self._submitit_command_str, "")


def options(job: Job, site: Slurm, minutes: float, after: Sequence[str]) -> dict[str, Any]:
    """`after` holds Slurm's ids."""
    gpu = f"gpu:{site.gpu_type}" if site.gpu_type else "gpu"
    given = {
        "job-name": job.label,
        "chdir": _root(job),
        "nodes": job.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": job.procs_per_node * (site.cpus_per_proc or CPUS_A_PROC[job.device]),
        "gres": f"{gpu}:{job.procs_per_node}" if job.device == "cuda" else None,
        "mem": site.memory_gb_per_proc and f"{math.ceil(site.memory_gb_per_proc * job.procs_per_node * 1024)}M",
        "time": int(min(minutes, max(_FEWEST_MINUTES, math.ceil(_MARGIN * job.seconds / 60)))),
        "dependency": ":".join(["afterany", *after]) if after else None,
        "export": "ALL",
        **site.model_dump(include={"partition", "account", "qos", "constraint", "exclusive"}),
        **site.sbatch,
    }
    return {name: value for name, value in given.items() if value is not None and value is not False}


def text(job: Job, site: Slurm, minutes: float, after: Sequence[str] = ()) -> str:
    return _executor(job, site, options(job, site, minutes, after)).text()


def submit(job: Job, site: Slurm, minutes: float, after: Sequence[str]) -> str:
    """Slurm's id. Secrets travel in sbatch's environment, which Slurm hands to the job."""
    chosen = options(job, site, minutes, after)
    if (link := _root(job)) != job.root and not link.is_symlink():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(job.root)
    try:
        variables = client.environment(chosen) | agent.carrying_secrets(job)
        with _as_environment(variables), contextlib.redirect_stderr(io.StringIO()):
            return str(_executor(job, site, chosen).submit(agent.run, str(job.folder)).job_id)
    except (FailedJobError, FailedSubmissionError) as error:
        for unused in (*job.folder.glob("*.pkl"), *job.folder.glob(".submission_file_*")):
            unused.unlink()
        raise client.SlurmError(client.in_one_line(str(error))) from None


def submitted_id(job: Job) -> str | None:
    """submitit names its copy of the script for it."""
    return next((path.name.partition("_")[0] for path in job.folder.glob("*_submission.sh")), None)


def _root(job: Job) -> Path:
    """The run's folder, or a link to it where an #SBATCH line cannot hold its path."""
    root = cache.root() / "links" / digest(job.root) if _UNFIT.search(str(job.root)) else job.root
    if unfit := _UNFIT.search(str(root)):
        raise UsageError(f"Slurm cannot take {unfit[0]!r} in a path. Choose another out=, or set QUALIFY_CACHE.")
    return root


def _executor(job: Job, site: Slurm, chosen: Mapping[str, Any]) -> _Executor:
    # A module may set PYTHONPATH for another Python, and the runner may not be installed but run from its checkout.
    python = shlex.join([f"{Path(__file__).parents[3]}", sys.executable])
    executor = _Executor(_root(job) / job.folder.relative_to(job.root), python=f"PYTHONPATH={python}")
    by_submitit = {name.replace("-", "_"): chosen[name] for name in ("job-name", "nodes", "time")}
    executor.update_parameters(
        **by_submitit,
        additional_parameters={
            name: value for name, value in chosen.items() if name.replace("-", "_") not in by_submitit
        },
        setup=[*site.setup, *(f"module load {shlex.quote(name)} || exit" for name in site.modules)] or None,
        use_srun=False,
        stderr_to_stdout=True,
        signal_delay_s=0,  # no warning before the limit: each task's records are whole as soon as it ends
        wckey=None,
    )
    return executor


@contextlib.contextmanager
def _as_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """submitit gives sbatch this process's own."""
    before = dict(os.environ)
    try:
        os.environ.clear()
        os.environ.update(variables)
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
