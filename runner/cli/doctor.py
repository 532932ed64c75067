"""The `doctor` verb."""

from __future__ import annotations

import argparse
import shutil

from rich.text import Text

from runner.cli import build, run_options
from runner.cli.console import say, show
from runner.cli.main import UNDECIDED
from runner.cli.progress import RoundProgress
from runner.errors import UsageError
from runner.launch.interface import Launcher
from runner.launch.jobs import Job
from runner.plan.request import RunRequest
from runner.report import doctor_checks
from runner.scheduler import forecast, job_cleanup, run_setup, task_requests
from runner.scheduler.dispatch import Dispatcher
from runner.scheduler.job_monitor import JobMonitor, StoppedError
from runner.scheduler.task_requests import TaskRequest
from runner.store.attempt import Evidence
from runner.store.collect import Collector
from runner.store.folder import CLUSTER_FILE, RunFolder
from runner.store.job_exit import JobExit


def main(options: argparse.Namespace) -> int:
    """Runs a small job on each stack, and prints each check that it reached."""
    request = run_options.read(options, needs_cells=False)
    launcher = run_options.launcher(request.settings)
    run = run_options.folder(request.settings, "doctor")
    if run.holds_a_run():
        raise UsageError(f"out={run.path} holds a run. Give doctor a new folder beside it.")
    run.check_free()
    specs = run_options.stacks(request)
    tasks = _tasks(request, run, launcher)
    stacks = build.build(request, specs)
    folder_is_new = not run.path.exists()
    collector = Collector(run)
    with run.owned():
        manifest = run_setup.begin(run, request, {"verb": "doctor"}, stacks, {})
        run_setup.stage_files(run, request)
        environments = {ready.stack.name: ready.environment for ready in stacks}
        try:
            ended = _run_jobs(Dispatcher(run, manifest, environments, request.settings), tasks, launcher, collector)
        except StoppedError:
            say("The check was cancelled from another shell.")
            return UNDECIDED

    if not _show_checks(ended, collector):
        show(f"\nThe logs are in {run.path}")
        return 1
    show("\nThis site can run a job.")
    if folder_is_new and not (run.path / CLUSTER_FILE).exists():  # which `cancel` would need
        shutil.rmtree(run.path, ignore_errors=True)
    return 0


def _tasks(request: RunRequest, run: RunFolder, launcher: Launcher) -> list[TaskRequest]:
    """On two nodes where there are two, or on as many as the sweep's widest cell if that is more."""
    plan = request.plan
    draft = forecast.draft(request, run, {})
    procs = max((cell.procs_per_node for cell in plan.cells), default=plan.procs_per_node)
    widest = max((cell.nodes for cell in plan.runnable()), default=1)

    def checked_tasks(nodes: int) -> list[TaskRequest]:
        tasks = [task_requests.doctor(side.name, nodes, procs) for side in request.sides]
        job_plans = draft.pack(tasks, Evidence({}), launcher.time_limit_s())
        launcher.check([draft.describe(job_plan, "1") for job_plan in job_plans])
        return tasks

    tasks = checked_tasks(widest)
    if widest == 1 and (launcher.queues or not plan.on_gpus):
        try:
            return checked_tasks(2)
        except UsageError as error:
            say(f"warning: the network between nodes is not checked. {error}")
    return tasks


def _run_jobs(
    dispatcher: Dispatcher, tasks: list[TaskRequest], launcher: Launcher, collector: Collector
) -> list[tuple[Job, JobExit]]:
    job_plans = dispatcher.pack(tasks, Evidence({}), launcher.time_limit_s())
    jobs = [dispatcher.write(job_plan, Evidence({})) for job_plan in job_plans]
    try:
        with RoundProgress(launcher.queues) as progress:
            for job in jobs:
                launcher.submit(job)
            return list(
                JobMonitor(dispatcher.run, launcher, collector, progress).until_ended("Checking the site", jobs)
            )
    finally:
        job_cleanup.cancel(dispatcher.run, launcher)
        launcher.close(dispatcher.run)


def _show_checks(ended: list[tuple[Job, JobExit]], collector: Collector) -> bool:
    """Returns whether all passed."""
    all_passed = True
    for job, job_exit in ended:
        for job_step, folder in zip(job.job_steps, job.attempts(), strict=True):
            attempt = collector.attempt(folder)
            show(f"\n{attempt.stack}, on {job.nodes} x {job.procs_per_node} ranks:")
            for check in doctor_checks.checks(job, job_step, job_exit, attempt):
                mark = ("ok    ", "green") if check.passed else ("FAILED", "bold red")
                show(Text.assemble("  ", mark, f" {check.name}: {check.detail}"))
                all_passed &= check.passed
    return all_passed
