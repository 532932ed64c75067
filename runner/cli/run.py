"""The `run` verb."""

from __future__ import annotations

import argparse

from runner.cli import build, plan, report, run_options, status
from runner.cli.console import say
from runner.cli.main import UNDECIDED
from runner.cli.progress import RoundProgress
from runner.errors import UsageError
from runner.judge.judge import Criteria
from runner.launch.interface import Launcher
from runner.plan.request import RunRequest
from runner.scheduler import background, controller, model_download, run_setup, run_verdict
from runner.scheduler.dispatch import Dispatcher
from runner.scheduler.job_monitor import JobMonitor, StoppedError
from runner.stacks import prepare
from runner.store.collect import Collector
from runner.store.folder import RunFolder


def main(options: argparse.Namespace) -> int:
    """Plans the run that the command line asks for, and executes it."""
    request = run_options.read(options, may_fetch=True)
    return execute(request, run_options.folder(request.settings), options if options.detach else None)


def execute(request: RunRequest, run: RunFolder, detached: argparse.Namespace | None = None) -> int:
    """Begins the run, or resumes the one in its folder, and returns the exit status.

    `detached` is the command line of a run that is to go on without this process.
    """
    settings = request.settings
    run_options.require_cells(request)
    waivers = report.read_waivers(settings.waivers)
    criteria = Criteria(bands=settings.bands.by_signal(), waivers=waivers, repeats=settings.timing.repeats)
    specs = run_options.stacks(request)
    launcher = run_options.launcher(settings)
    identity = run_setup.identity(request, specs)
    resumed = run_setup.find_run(run, identity)
    if resumed:
        run.forget_stop()
    if launcher.queues:
        launcher.check([job for job, _ in plan.forecast_jobs(request, specs, run, launcher)])

    say(plan.summary(request))
    plan.warn_of_gaps(request)
    plan.warn_of_memory(request)
    if resumed:
        say(f"Carrying on the run in {run.path}, with its stored locks")
        sources = resumed.sources
        stacks = prepare.from_locks(specs, resumed.stacks, say, run_options.images(request))
    else:
        sources = model_download.sources(request.plan, say)
        stacks = build.build(request, specs)

    with run.owned():
        manifest = resumed or run_setup.begin(run, request, identity, stacks, sources)
        # An earlier verdict must not outlive a controller that is killed before it can write another.
        run_verdict.write_reports(run, manifest, criteria)
        if launcher.queues or not detached:
            run_setup.stage_files(run, request)
            dispatcher = Dispatcher(run, manifest, {ready.stack.name: ready.environment for ready in stacks}, settings)
            try:
                return _run_and_report(dispatcher, launcher, criteria, detach=bool(detached))
            finally:
                launcher.close(run)
    background.start(run, run_options.as_typed(detached))
    say(f"The run goes on in the background.\n{status.ways_back(run)}")
    return UNDECIDED


def _run_and_report(dispatcher: Dispatcher, launcher: Launcher, criteria: Criteria, detach: bool) -> int:
    run = dispatcher.run
    collector = Collector(run)
    try:
        with RoundProgress(launcher.queues) as progress:
            jobs_are_left = controller.run(dispatcher, JobMonitor(run, launcher, collector, progress), criteria, detach)
    except UsageError:
        raise
    except StoppedError:
        say(f"The run was cancelled from another shell. To carry on, repeat the command with out={run.path}")
        return UNDECIDED
    except KeyboardInterrupt:
        say(f"Interrupted. {status.left_behind(run, launcher)}")
        return UNDECIDED
    except BaseException:
        say(status.left_behind(run, launcher))
        raise
    if jobs_are_left:
        say(status.left_behind(run, launcher))
        return UNDECIDED
    return report.conclude(run, dispatcher.manifest, criteria, collector)
