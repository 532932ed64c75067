"""The `run` verb."""

from __future__ import annotations

import argparse

from runner.cli import background, build, plan, report, run_options, status
from runner.cli.console import say
from runner.cli.main import UNDECIDED
from runner.cli.progress import RoundProgress
from runner.errors import UsageError
from runner.judge import known_issues
from runner.judge.judge import Criteria, judge
from runner.launch.interface import Launcher
from runner.plan.request import Request
from runner.scheduler import job_cleanup, model_download, run_setup
from runner.scheduler.dispatch import Dispatcher
from runner.scheduler.job_monitor import JobMonitor, StoppedError
from runner.scheduler.loop import Scheduler
from runner.stacks import prepare
from runner.store.collect import Collector
from runner.store.folder import RunFolder


def main(options: argparse.Namespace) -> int:
    request = run_options.read(options)
    return execute(request, run_options.folder(request.settings), options if options.detach else None)


def execute(request: Request, run: RunFolder, detached: argparse.Namespace | None = None) -> int:
    """`detached` is the command line of a run that is to go on without this process."""
    settings = request.settings
    if not request.plan.cells:
        raise UsageError(f"No cell of this matrix can run. {request.plan.skipped[0].reason}")
    criteria = Criteria(
        bands=settings.bands.by_signal(), waivers=report.read_waivers(settings.waivers), repeats=settings.timing.repeats
    )
    asked, launcher = run_options.stacks(request), run_options.launcher(settings)
    identity = run_setup.identity(request, asked)

    manifest = run_setup.stored(run, identity)
    if manifest:
        run.forget_stop()
    if launcher.queues:
        launcher.check([job for job, _ in plan.forecast_jobs(request, asked, run, launcher)])
    say(plan.summary(request))
    plan.warn_of_gaps(request)
    plan.warn_of_memory(request)
    if manifest:
        say(f"Carrying on the run in {run.path}, with its stored locks")
        sources, stacks = manifest.sources, prepare.again(asked, manifest.stacks, say, run_options.images(request))
    else:
        sources = model_download.sources(request.plan, say)
        stacks = build.build(request, asked)
    with run.owned():
        if manifest is None and run_setup.stored(run, identity):
            raise UsageError(f"Another command began a run in {run.path} meanwhile. Repeat this one to carry it on.")
        manifest = manifest or run_setup.begin(run, request, identity, stacks, sources)
        # An earlier verdict must not outlive a controller that is killed before it can write another.
        report.store(run, manifest, criteria)
        if launcher.queues or not detached:
            run_setup.stage_files(run, request)
            environments = {ready.stack.name: ready.environment for ready in stacks}
            try:
                return _launch(Dispatcher(run, manifest, environments, settings), launcher, criteria, bool(detached))
            finally:
                launcher.close(run)
    background.start(run, detached)
    say(f"The run goes on in the background.\n{status.ways_back(run)}")
    return UNDECIDED


def _launch(dispatcher: Dispatcher, launcher: Launcher, criteria: Criteria, detach: bool) -> int:
    run, manifest, collector, issues = (
        dispatcher.run,
        dispatcher.manifest,
        Collector(dispatcher.run),
        known_issues.shipped(),
    )
    try:
        with RoundProgress(launcher.queues) as progress:
            watching = JobMonitor(run, launcher, collector, progress)
            rounds = Scheduler(dispatcher, watching, lambda evidence: judge(manifest, evidence, criteria, issues))
            if not detach:
                rounds.run()
            elif rounds.submit_ahead():
                say(status.left_behind(run, launcher))
                return UNDECIDED
    except UsageError:
        job_cleanup.cancel(run, launcher)
        report.store(run, manifest, criteria, collector)
        raise
    except StoppedError:
        job_cleanup.cancel(run, launcher)
        say(f"The run was cancelled from another shell. To carry on, repeat the command with out={run.path}")
    except BaseException as error:  # a place in a queue is worth keeping, whatever happened to this process
        if not launcher.queues:
            job_cleanup.cancel(run, launcher)
        if not isinstance(error, KeyboardInterrupt):
            say(status.left_behind(run, launcher))
            raise
        say(f"Interrupted. {status.left_behind(run, launcher)}")
    else:
        return report.conclude(run, manifest, criteria, collector)
    report.store(run, manifest, criteria, collector)
    return UNDECIDED
