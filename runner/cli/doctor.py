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
from runner.plan.request import Request
from runner.report import doctor_checks
from runner.scheduler import forecast, job_cleanup, run_setup, task_requests
from runner.scheduler.dispatch import Dispatcher
from runner.scheduler.job_monitor import JobMonitor, StoppedError
from runner.scheduler.task_requests import TaskRequest
from runner.store.attempt import Evidence
from runner.store.collect import Collector
from runner.store.folder import CLUSTER_FILE, RunFolder


def main(options: argparse.Namespace) -> int:
    request = run_options.read(options, needs_cells=False)
    launcher, run = run_options.launcher(request.settings), run_options.folder(request.settings, "doctor")
    if run.holds_a_run():
        raise UsageError(f"out={run.path} holds a run. Give doctor a new folder beside it.")
    run.check_free()
    asked, wanted = run_options.stacks(request), _orders(request, run, launcher)
    stacks = build.build(request, asked)
    made, collector = not run.path.exists(), Collector(run)
    with run.owned(), RoundProgress(launcher.queues) as progress:
        manifest = run_setup.begin(run, request, {"verb": "doctor"}, stacks, {})
        run_setup.stage_files(run, request)
        dispatcher = Dispatcher(run, manifest, {one.stack.name: one.environment for one in stacks}, request.settings)
        jobs = [
            dispatcher.write(one, Evidence({}))
            for one in dispatcher.pack(wanted, Evidence({}), launcher.time_limit_s())
        ]
        try:
            for job in jobs:
                launcher.submit(job)
            ended = list(JobMonitor(run, launcher, collector, progress).until_ended("Checking the site", jobs))
        except StoppedError:
            say("The check was cancelled from another shell.")
            return UNDECIDED
        finally:
            job_cleanup.cancel(run, launcher)
            launcher.close(run)

    sound = True
    for job, job_exit in ended:
        for job_step, folder in zip(job.job_steps, job.attempts(), strict=True):
            attempt = collector.attempt(folder)
            show(f"\n{attempt.stack}, on {job.nodes} x {job.procs_per_node} ranks:")
            for check in doctor_checks.checks(job, job_step, job_exit, attempt):
                mark = ("ok    ", "green") if check.passed else ("FAILED", "bold red")
                show(Text.assemble("  ", mark, f" {check.name}: {check.detail}"))
                sound &= check.passed
    show("\nThis site can run a job." if sound else f"\nThe logs are in {run.path}")
    if sound and made and not (run.path / CLUSTER_FILE).exists():  # which `cancel` would need
        shutil.rmtree(run.path, ignore_errors=True)
    return int(not sound)


def _orders(request: Request, run: RunFolder, launcher: Launcher) -> list[TaskRequest]:
    """On two nodes where there are two, or as many as the sweep's widest cell if that is more."""
    plan, draft = request.plan, forecast.draft(request, run, {})
    procs = max((cell.procs_per_node for cell in plan.cells), default=plan.procs_per_node)
    needed = max((cell.nodes for cell in plan.runnable()), default=1)

    def checked(nodes: int) -> list[TaskRequest]:
        wanted = [task_requests.doctor(side.name, nodes, procs) for side in request.sides]
        launcher.check([draft.describe(one, "1") for one in draft.pack(wanted, Evidence({}), launcher.time_limit_s())])
        return wanted

    wanted = checked(needed)
    if needed == 1 and (launcher.queues or plan.device == "cpu"):
        try:
            return checked(2)
        except UsageError as error:
            say(f"warning: the network between nodes is not checked. {error}")
    return wanted
