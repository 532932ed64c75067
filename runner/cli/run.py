"""The `run` verb."""

from __future__ import annotations

import argparse

from runner.cli import asking, background, build, plan, report, status
from runner.cli.console import say
from runner.cli.main import UNDECIDED
from runner.cli.progress import RoundProgress
from runner.errors import UsageError
from runner.judge import known
from runner.judge.judge import Criteria, judge
from runner.launch.interface import Launcher
from runner.plan.request import Request
from runner.rounds import beginning, endings, fetch
from runner.rounds.dispatch import Dispatcher
from runner.rounds.loop import Rounds
from runner.rounds.watch import StoppedError, Watch
from runner.stacks import prepare
from runner.store.collect import Collector
from runner.store.folder import RunFolder


def main(options: argparse.Namespace) -> int:
    request = asking.read(options)
    return carry_out(request, asking.folder(request.settings), options if options.detach else None)


def carry_out(request: Request, run: RunFolder, detached: argparse.Namespace | None = None) -> int:
    """`detached` is the command line of a run that is to go on without this process."""
    settings = request.settings
    if not request.plan.cells:
        raise UsageError(f"No cell of this matrix can run. {request.plan.skipped[0].reason}")
    criteria = Criteria(
        bands=settings.bands.by_signal(), waivers=report.read_waivers(settings.waivers), repeats=settings.timing.repeats
    )
    asked, launcher = asking.stacks(request), asking.launcher(settings)
    identity = beginning.identity(request, asked)

    manifest = beginning.stored(run, identity)
    if manifest:
        run.forget_stop()
    if launcher.queues:
        launcher.check([job for job, _ in plan.foresee(request, asked, run, launcher)])
    say(plan.summary(request))
    plan.warn_of_gaps(request)
    plan.warn_of_memory(request)
    if manifest:
        say(f"Carrying on the run in {run.path}, with its stored locks")
        sources, stacks = manifest.sources, prepare.again(asked, manifest.stacks, say, asking.images(request))
    else:
        sources = fetch.sources(request.plan, say)
        stacks = build.build(request, asked)
    with run.owned():
        if manifest is None and beginning.stored(run, identity):
            raise UsageError(f"Another command began a run in {run.path} meanwhile. Repeat this one to carry it on.")
        manifest = manifest or beginning.begin(run, request, identity, stacks, sources)
        # An earlier verdict must not outlive a controller that is killed before it can write another.
        report.store(run, manifest, criteria)
        if launcher.queues or not detached:
            beginning.hand_over(run, request)
            environments = {ready.stack.name: ready.environment for ready in stacks}
            try:
                return _launch(Dispatcher(run, manifest, environments, settings), launcher, criteria, bool(detached))
            finally:
                launcher.close(run)
    background.start(run, detached)
    say(f"The run goes on in the background.\n{status.ways_back(run)}")
    return UNDECIDED


def _launch(dispatcher: Dispatcher, launcher: Launcher, criteria: Criteria, detach: bool) -> int:
    run, manifest, collector, issues = dispatcher.run, dispatcher.manifest, Collector(dispatcher.run), known.shipped()
    try:
        with RoundProgress(launcher.queues) as progress:
            watching = Watch(run, launcher, collector, progress)
            rounds = Rounds(dispatcher, watching, lambda evidence: judge(manifest, evidence, criteria, issues))
            if not detach:
                rounds.run()
            elif rounds.submit_ahead():
                say(status.left_behind(run, launcher))
                return UNDECIDED
    except UsageError:
        endings.cancel(run, launcher)
        report.store(run, manifest, criteria, collector)
        raise
    except StoppedError:
        endings.cancel(run, launcher)
        say(f"The run was cancelled from another shell. To carry on, repeat the command with out={run.path}")
    except BaseException as error:  # a place in a queue is worth keeping, whatever happened to this process
        if not launcher.queues:
            endings.cancel(run, launcher)
        if not isinstance(error, KeyboardInterrupt):
            say(status.left_behind(run, launcher))
            raise
        say(f"Interrupted. {status.left_behind(run, launcher)}")
    else:
        return report.conclude(run, manifest, criteria, collector)
    report.store(run, manifest, criteria, collector)
    return UNDECIDED
