"""Turns orders into jobs, and writes the files that the worker starts from."""

from __future__ import annotations

import itertools
import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from runner.config.record import digest
from runner.config.secrets import public
from runner.config.settings import Settings
from runner.config.site import Mount
from runner.launch.jobs import Job, JobStepLaunch
from runner.protocol.messages import JobStep, Task
from runner.scheduler import packing, run_setup
from runner.scheduler.durations import Durations
from runner.scheduler.packing import JobPlan
from runner.scheduler.task_requests import TaskRequest
from runner.stacks.environment import Environment
from runner.stacks.images import in_pods
from runner.store.attempt import Evidence
from runner.store.folder import AttemptSpec, RunFolder
from runner.store.job_exit import JobExit
from runner.store.manifest import Manifest

_LOAD_S_A_BILLION_PARAMETERS = 60
_SLOW_AND_SILENT_S = 3600  # compiling an op, or reading a large checkpoint through
_MOST_CAUTION = 16


@dataclass(frozen=True)
class Dispatcher:
    run: RunFolder
    manifest: Manifest
    environments: Mapping[str, Environment]  # by stack
    settings: Settings

    def pack(self, orders: list[TaskRequest], evidence: Evidence, limit_s: float | None) -> list[JobPlan]:
        """Each job that ran out of time doubles the estimates."""
        job_exits = [JobExit.read(folder) for folder in self.run.job_folders()]
        caution = min(_MOST_CAUTION, 2 ** sum(one is not None and one.cause == "time_limit" for one in job_exits))
        durations = Durations(self.manifest.plan, evidence, self.manifest.isolation == "spawn", caution)
        return packing.pack(orders, durations.of, limit_s) if orders else []

    def describe(self, packed: JobPlan, name: str, after: Sequence[str] = ()) -> Job:
        """Writes nothing."""
        files = (Path("jobs", name, f"turn-{number}.json") for number in range(1, len(packed.job_steps) + 1))
        return Job(
            name=name,
            label=f"qualify-{self.manifest.id if self._in_pods else digest(self.run.path)[:8]}-{name}",
            launcher=self.settings.launcher.name,
            root=self.run.path,
            nodes=packed.nodes,
            procs_per_node=packed.procs_per_node,
            device=self.manifest.plan.device,
            job_steps=[
                self._start(file, orders[0].stack) for file, orders in zip(files, packed.job_steps, strict=True)
            ],
            seconds=packed.seconds,
            after=list(after),
            timed=packed.timed,
            together=bool(packed.alternating),
        )

    def write(self, packed: JobPlan, evidence: Evidence, after: Sequence[str] = ()) -> Job:
        folder, stacks = self.run.new_job(), {stack.name: stack for stack in self.manifest.stacks}
        job = self.describe(packed, folder.name, after)
        spawns = self.manifest.isolation == "spawn"
        tasks = {
            id(one): self._task(one, one.cold or spawns, evidence, folder)
            for job_step in packed.job_steps
            for one in job_step
        }
        for before, order in itertools.pairwise(packed.alternating):
            tasks[id(order)] = replace(tasks[id(order)], after=tasks[id(before)].folder)
        for start, orders in zip(job.job_steps, packed.job_steps, strict=True):
            stack = stacks[orders[0].stack]
            job_step = JobStep(
                tasks=[tasks[id(order)] for order in orders],
                nodes=packed.nodes,
                device=self.manifest.plan.device,
                isolation="spawn" if orders[0].cold or spawns else "fork",
                versions={name: stack.versions[name] for name in stack.pinned},
                together=[str(one.step_file) for one in job.job_steps if job.together],
                late_s=self.settings.site.slurm.late_files if job.launcher == "slurm" else 0,
            )
            self.run.write(start.step_file, json.dumps(asdict(job_step), indent=1))
        job.write()
        return job

    def variables(self, stack: str) -> dict[str, str]:
        return run_setup.site_env(self.settings) | self.environments[stack].variables

    @property
    def _in_pods(self) -> bool:
        return any(environment.in_a_pod for environment in self.environments.values())

    def _start(self, step_file: Path, stack: str) -> JobStepLaunch:
        environment, site = self.environments[stack], self.settings.site
        variables = self.variables(stack)
        secrets = {name: variables[name] for name, shown in public(variables).items() if shown != variables[name]}
        container, passed = environment.container, site.containers.pass_env
        if container and environment.in_a_pod:
            folders = filter(Path.is_dir, map(Path, self.manifest.sources.values()))
            models = [Mount(source=str(folder), target=str(in_pods.model(folder))) for folder in folders]
            container = container.model_copy(update={"mounts": [*container.mounts, *models]})
            if "pass_env" not in site.containers.model_fields_set:  # others can read what enters a namespace
                passed = []
        elif container:
            # The run folder only links to a model's files, and the hub's cache links them on once more.
            sources = [Path(folder) for folder in self.manifest.sources.values()]
            linked = [path.resolve().parent for folder in sources for path in folder.glob("*") if path.is_symlink()]
            container = container.model_copy(update={"mounts": [*container.mounts, *site.containers.mounts]})
            job = self.manifest.plan.command
            more = filter(None, [site.nvme_path, job.folder if job and not job.files else None])
            container = container.seeing([self.run.path, *sources, *linked, *more])
        return JobStepLaunch(
            step_file=step_file,
            python=environment.python,
            variables={name: value for name, value in variables.items() if name not in secrets},
            secrets=secrets,
            passed=passed,
            container=container,
        )

    def _task(self, order: TaskRequest, cold: bool, evidence: Evidence, job: Path) -> Task:
        ranks = [order.nodes * one for one in order.ranks_per_node]
        attempt_spec = AttemptSpec(
            uuid.uuid4().hex, ranks, cold, order.note, order.spec, job.as_posix(), confirms=order.confirms
        )
        parameters = evidence.inputs.get(order.spec.get("weights", ""), {}).get("parameters", 0)
        source = order.spec.get("source")
        slow = order.kind == "ops" or source
        allowance = _SLOW_AND_SILENT_S if slow else _LOAD_S_A_BILLION_PARAMETERS * parameters / 1e9
        copied = {"source": str(in_pods.model(Path(source)))} if source and self._in_pods else {}
        own = self.manifest.plan.command if order.kind == "command" else None
        return Task(
            kind=order.kind,
            spec=order.spec | copied,
            folder=self.run.new_attempt(order.stack, order.task, attempt_spec).as_posix(),
            token=attempt_spec.token,
            ranks_per_node=list(order.ranks_per_node),
            start_limit_s=own.silence if own else self.settings.timeouts.start + allowance,
            step_limit_s=self.settings.timeouts.step,
            needs=[*(order.spec[key] for key in ("weights", "batches") if order.spec.get(key)), *order.ops],
        )
