"""Turns task requests into jobs, and writes the files that the worker starts from."""

from __future__ import annotations

import itertools
import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from runner.config.record import digest
from runner.config.secrets import mask_secrets
from runner.config.settings import Settings
from runner.config.site import Mount
from runner.launch.jobs import Job, JobStepLaunch
from runner.protocol.interleaving import Interleaving
from runner.protocol.messages import JobStep, Task
from runner.scheduler import packing, run_setup, workloads
from runner.scheduler.durations import Durations
from runner.scheduler.packing import JobPlan
from runner.scheduler.task_requests import TaskRequest
from runner.stacks.environment import Environment
from runner.stacks.images import in_pods
from runner.stacks.images.runtimes import Container
from runner.store.attempt import Evidence
from runner.store.folder import AttemptSpec, RunFolder
from runner.store.job_exit import JobExit
from runner.store.manifest import Manifest

_LOAD_S_A_BILLION_PARAMETERS = 60
# To make a universal checkpoint, one process twice reads and writes 12 bytes a parameter. This allows for 100 MB/s.
_CONVERT_S_A_BILLION_PARAMETERS = 480
_SLOW_AND_SILENT_S = 3600  # compiling an op, or reading a large checkpoint through
_SLOWER_WITH_CUDA = 5  # a forked task's estimate has nothing for starting CUDA and NCCL
_MOST_CAUTION = 16


@dataclass(frozen=True)
class Dispatcher:
    """Makes the jobs of one run."""

    run: RunFolder
    manifest: Manifest
    environments: Mapping[str, Environment]  # by stack
    settings: Settings

    def pack(
        self, requests: list[TaskRequest], evidence: Evidence, limit_s: float | None, overlaps_steps: bool = True
    ) -> list[JobPlan]:
        """Shares tasks out among jobs that fit the time limit. Each job that timed out doubles the estimates."""
        exits = [JobExit.read(folder) for folder in self.run.job_folders()]
        timed_out = sum(job_exit is not None and job_exit.cause == "time_limit" for job_exit in exits)
        durations = Durations(self.manifest.plan, evidence, self._spawns, caution=min(_MOST_CAUTION, 2**timed_out))
        if limit_s and self.manifest.plan.on_gpus and self.manifest.plan.is_built_in and not self._spawns:
            limit_s /= _SLOWER_WITH_CUDA
        if not overlaps_steps:
            requests = [replace(request, steps_a_turn=0) for request in requests]
        return packing.pack(requests, durations.of, limit_s)

    def describe(self, job_plan: JobPlan, name: str, after: Sequence[str] = ()) -> Job:
        """The job, without writing anything. It waits for the jobs that `after` names."""
        job_steps = []
        for number, requests in enumerate(job_plan.job_steps, start=1):
            job_steps.append(self._launch_of(Path("jobs", name, f"turn-{number}.json"), requests[0].stack))
        run_id = self.manifest.id if self._in_pods else digest(self.run.path)[:8]
        return Job(
            name=name,
            label=f"qualify-{run_id}-{name}",
            launcher=self.settings.launcher.name,
            root=self.run.path,
            nodes=job_plan.nodes,
            procs_per_node=job_plan.procs_per_node,
            device=self.manifest.plan.device,
            shares_gpus=self.manifest.plan.shares_gpus(job_plan.nodes * job_plan.procs_per_node),
            job_steps=job_steps,
            seconds=job_plan.seconds,
            after=list(after),
            timed=job_plan.timed,
            together=bool(job_plan.alternating),
        )

    def write(self, job_plan: JobPlan, evidence: Evidence, after: Sequence[str] = ()) -> Job:
        """Makes the job's folder, and a folder for each of its attempts. The job can then be submitted."""
        folder = self.run.new_job()
        job = self.describe(job_plan, folder.name, after)
        tasks = {id(request): self._task(request, evidence, folder) for step in job_plan.job_steps for request in step}
        for earlier, later in itertools.pairwise(job_plan.alternating):
            tasks[id(later)] = replace(tasks[id(later)], after=tasks[id(earlier)].folder)
        interleaved = [request for request in job_plan.alternating if request.interleaved]
        for _, group in itertools.groupby(interleaved, lambda request: request.task):
            pair = list(group)
            token, folders = tasks[id(pair[0])].token, [tasks[id(request)].folder for request in pair]
            for place, request in enumerate(pair):
                interleaving = Interleaving(token, folders, place, request.steps_a_turn)
                tasks[id(request)] = replace(tasks[id(request)], interleaving=asdict(interleaving))

        stacks = {stack.name: stack for stack in self.manifest.stacks}
        for launch, requests in zip(job.job_steps, job_plan.job_steps, strict=True):
            stack = stacks[requests[0].stack]
            job_step = JobStep(
                tasks=[tasks[id(request)] for request in requests],
                nodes=job_plan.nodes,
                device=job.device,
                shares_gpus=job.shares_gpus,
                isolation="spawn" if requests[0].cold or self._spawns else "fork",
                versions={name: stack.versions[name] for name in stack.pinned},
                together=[str(other.step_file) for other in job.job_steps] if job.together else [],
                late_s=self.settings.site.slurm.late_files if job.launcher == "slurm" else 0,
            )
            self.run.write(launch.step_file, json.dumps(asdict(job_step), indent=1))
        job.write()
        return job

    def variables(self, stack: str) -> dict[str, str]:
        """The environment variables of that stack's ranks, secrets included."""
        defaults = workloads.of(self.manifest.plan).variables()
        return defaults | run_setup.site_env(self.settings) | self.environments[stack].variables

    @property
    def _spawns(self) -> bool:
        return self.manifest.isolation == "spawn"

    @property
    def _in_pods(self) -> bool:
        return any(environment.in_a_pod for environment in self.environments.values())

    def _launch_of(self, step_file: Path, stack: str) -> JobStepLaunch:
        environment = self.environments[stack]
        variables = self.variables(stack)
        secrets = {name: variables[name] for name, shown in mask_secrets(variables).items() if shown != variables[name]}
        containers = self.settings.site.containers
        container = environment.container
        passed = containers.pass_env
        if container and environment.in_a_pod:
            container = self._with_pod_mounts(container)
            if "pass_env" not in containers.model_fields_set:  # others can read what enters a namespace
                passed = []
        elif container:
            container = self._with_host_mounts(container)
        return JobStepLaunch(
            step_file=step_file,
            python=environment.python,
            variables={name: value for name, value in variables.items() if name not in secrets},
            secrets=secrets,
            passed=passed,
            container=container,
        )

    def _with_pod_mounts(self, container: Container) -> Container:
        folders = [folder for folder in map(Path, self.manifest.sources.values()) if folder.is_dir()]
        models = [Mount(source=str(folder), target=str(in_pods.model(folder))) for folder in folders]
        return container.model_copy(update={"mounts": [*container.mounts, *models]})

    def _with_host_mounts(self, container: Container) -> Container:
        site = self.settings.site
        # The run folder only links to a model's files, and the hub's cache links them on once more.
        models = [Path(folder) for folder in self.manifest.sources.values()]
        linked = [path.resolve().parent for folder in models for path in folder.glob("*") if path.is_symlink()]
        folders: list[Path | str] = [self.run.path, *models, *linked]
        if site.nvme_path:
            folders.append(site.nvme_path)
        folders += workloads.of(self.manifest.plan).host_folders()
        return container.model_copy(update={"mounts": [*container.mounts, *site.containers.mounts]}).with_mounts(
            folders
        )

    def _task(self, request: TaskRequest, evidence: Evidence, job_folder: Path) -> Task:
        """Also makes the attempt's folder."""
        attempt_spec = AttemptSpec(
            token=uuid.uuid4().hex,
            ranks=request.ranks,
            cold=request.cold or self._spawns,
            note=request.note,
            spec=request.spec,
            job=job_folder.as_posix(),
            confirms=request.confirms,
            interleaved=request.interleaved,
        )
        spec = dict(request.spec)
        if spec.get("source") and self._in_pods:
            spec["source"] = str(in_pods.model(Path(spec["source"])))
        return Task(
            kind=request.kind,
            spec=spec,
            folder=self.run.new_attempt(request.stack, request.task, attempt_spec).as_posix(),
            token=attempt_spec.token,
            ranks_per_node=list(request.ranks_per_node),
            start_limit_s=self._start_limit_s(request, evidence),
            step_limit_s=self.settings.timeouts.step,
            needs=[*(spec[key] for key in ("weights", "batches") if spec.get(key)), *request.ops],
        )

    def _start_limit_s(self, request: TaskRequest, evidence: Evidence) -> float:
        """How long the task may be silent outside its training steps."""
        if request.silence_s is not None:
            return request.silence_s
        if request.kind == "ops" or request.spec.get("source"):
            return self.settings.timeouts.start + _SLOW_AND_SILENT_S
        converts = request.spec.get("resume_from") == "universal"
        per_billion = _CONVERT_S_A_BILLION_PARAMETERS if converts else _LOAD_S_A_BILLION_PARAMETERS
        return self.settings.timeouts.start + per_billion * request.parameters(evidence) / 1e9
