"""Builds and submits a job's batch script, which submitit writes from the options chosen here."""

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
from runner.launch.jobs import Job
from runner.launch.slurm import agent, client
from runner.stacks import cache

# Times the estimate. Asking for less than the limit lets a job start sooner.
_TIME_MARGIN = 4
_TIME_MARGIN_ON_GPUS = 10  # the estimate has nothing for starting CUDA and NCCL, which each task does
_FEWEST_MINUTES = 15
_UNSAFE_IN_SBATCH = re.compile(r"[%\\'\"\x00-\x1f]")


class _Executor(submitit.SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        return 1  # so that a script can be shown on a machine without Slurm

    def text(self) -> str:
        return self._make_submission_file_text(self._submitit_command_str, "")


def options(job: Job, site: Slurm, minutes: float, after: Sequence[str]) -> dict[str, Any]:
    """Choose a job's #SBATCH options. `minutes` is the time limit, and `after` the Slurm ids to wait for."""
    gpu = f"gpu:{site.gpu_type}" if site.gpu_type else "gpu"
    memory = None
    if site.memory_gb_per_proc:
        memory = f"{math.ceil(site.memory_gb_per_proc * job.procs_per_node * 1024)}M"
    margin = _TIME_MARGIN_ON_GPUS if job.placement.on_gpus else _TIME_MARGIN
    wanted_minutes = max(_FEWEST_MINUTES, math.ceil(margin * job.seconds / 60))
    all_options = {
        "job-name": job.label,
        "chdir": _sbatch_safe_root(job),
        "nodes": job.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": job.procs_per_node * (site.cpus_per_proc or job.placement.cpus_per_rank),
        "gres": f"{gpu}:{job.procs_per_node}" if job.placement.on_gpus else None,
        "mem": memory,
        "time": int(min(minutes, wanted_minutes)),
        "dependency": ":".join(["afterany", *after]) if after else None,
        "export": "ALL",
        **site.model_dump(include={"partition", "account", "qos", "constraint", "exclusive"}),
        **site.sbatch,
    }
    return {name: value for name, value in all_options.items() if value is not None and value is not False}


def text(job: Job, site: Slurm, minutes: float, after: Sequence[str] = ()) -> str:
    """Render a job's batch script."""
    return _executor(job, site, options(job, site, minutes, after)).text()


def preview(job: Job, site: Slurm, minutes: float, after: Sequence[str]) -> str:
    """Render the batch script for the user to read, followed by its srun commands as comments."""
    batch_script = text(job, site, minutes, after)
    cpus = options(job, site, minutes, ()).get("cpus-per-task", 1)
    commands = [
        shlex.join(agent.srun_command(job, job_step, "FIRST_NODE", "PORT", cpus, "JOB_ID"))
        for job_step in job.job_steps
    ]
    comments = re.sub(r"(?m)^", "#   ", "\n".join(commands))
    when = "at once" if job.together else "in order"
    return f"{batch_script}\n# That command runs these job steps {when}:\n{comments}"


def submit(job: Job, site: Slurm, minutes: float, after: Sequence[str]) -> str:
    """Submit a job with sbatch and return its Slurm id. Raises SlurmError if it is rejected.

    Secrets travel in sbatch's environment, which Slurm hands to the job.
    """
    sbatch_options = options(job, site, minutes, after)
    link = _sbatch_safe_root(job)
    if link != job.root and not link.is_symlink():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(job.root)
    try:
        variables = client.environment(sbatch_options) | agent.secrets_variable(job)
        with _replaced_environment(variables), contextlib.redirect_stderr(io.StringIO()):
            return str(_executor(job, site, sbatch_options).submit(agent.run, str(job.folder)).job_id)
    except (FailedJobError, FailedSubmissionError) as error:
        for unused in (*job.folder.glob("*.pkl"), *job.folder.glob(".submission_file_*")):
            unused.unlink()
        raise client.SlurmError(client.in_one_line(str(error))) from None


def submitted_id(job: Job) -> str | None:
    """Read a job's Slurm id from the name of submitit's copy of its script. None if it was never submitted."""
    copy = next(job.folder.glob("*_submission.sh"), None)
    return copy.name.partition("_")[0] if copy else None


def _sbatch_safe_root(job: Job) -> Path:
    """Return the run folder, or the path of a link to it if an #SBATCH line cannot hold its own path."""
    root = job.root
    if _UNSAFE_IN_SBATCH.search(str(root)):
        root = cache.root() / "links" / digest(job.root)
    if unsafe := _UNSAFE_IN_SBATCH.search(str(root)):
        raise UsageError(f"Slurm cannot take {unsafe[0]!r} in a path. Choose another out=, or set QUALIFY_CACHE.")
    return root


def _executor(job: Job, site: Slurm, sbatch_options: Mapping[str, Any]) -> _Executor:
    # A module may set PYTHONPATH for another Python, and the runner may not be installed but run from its checkout.
    checkout = Path(__file__).parents[3]
    python = f"PYTHONPATH={shlex.quote(str(checkout))} {shlex.quote(sys.executable)}"
    executor = _Executor(_sbatch_safe_root(job) / job.folder.relative_to(job.root), python=python)
    named = {name.replace("-", "_"): sbatch_options[name] for name in ("job-name", "nodes", "time")}
    additional = {name: value for name, value in sbatch_options.items() if name.replace("-", "_") not in named}
    setup = [*site.setup, *(f"module load {shlex.quote(name)} || exit" for name in site.modules)]
    executor.update_parameters(
        **named,
        additional_parameters=additional,
        setup=setup or None,
        use_srun=False,
        stderr_to_stdout=True,
        signal_delay_s=0,  # no warning before the limit: each task's records are complete as soon as it ends
        wckey=None,
    )
    return executor


@contextlib.contextmanager
def _replaced_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Replace os.environ for a moment, because submitit runs sbatch with this process's environment."""
    before = dict(os.environ)
    try:
        os.environ.clear()
        os.environ.update(variables)
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
