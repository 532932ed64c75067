"""The `run` verb."""

from __future__ import annotations

import argparse
import itertools
import time
from pathlib import Path

from runner.cli import build, plan, report
from runner.cli.console import say
from runner.cli.main import UNDECIDED
from runner.cli.progress import RoundProgress
from runner.errors import UsageError
from runner.judge import known
from runner.judge.judge import Criteria, judge
from runner.launch.registry import LAUNCHERS
from runner.plan.request import Request
from runner.report import files
from runner.rounds import beginning, fetch, input_cache
from runner.rounds.jobs import Dispatcher
from runner.rounds.loop import Rounds
from runner.stacks import prepare, specs
from runner.stacks.prepare import Ready
from runner.store.collect import Collector
from runner.store.folder import RunFolder
from runner.store.manifest import Manifest


def main(options: argparse.Namespace) -> int:
    request = plan.read_request(options)
    settings = request.settings
    if not request.plan.cells:
        raise UsageError(f"No cell of this matrix can run. {request.plan.skipped[0].reason}")
    criteria = Criteria(bands=settings.bands.by_signal(), waivers=report.read_waivers(settings.waivers))
    asked = specs.read(request.sides)
    identity = beginning.identity(request, asked)
    run = RunFolder(Path(settings.out) if settings.out else _fresh_folder(settings.sweep))

    manifest = beginning.stored(run, identity)
    say(plan.summary(request))
    if manifest:
        say(f"Carrying on the run in {run.path}, with its stored locks")
        sources, stacks = manifest.sources, prepare.again(asked, manifest.stacks, say)
    else:
        sources = fetch.sources(request.plan, say)
        stacks = build.build(request, asked)
    with run.owned():
        if manifest is None and beginning.stored(run, identity):
            raise UsageError(f"Another command began a run in {run.path} meanwhile. Repeat this one to carry it on.")
        manifest = manifest or beginning.begin(run, request, identity, stacks, sources)
        return _carry_out(run, request, manifest, stacks, criteria)


def _carry_out(run: RunFolder, request: Request, manifest: Manifest, stacks: list[Ready], criteria: Criteria) -> int:
    settings, collector, issues = request.settings, Collector(run), known.shipped()
    # An earlier verdict must not outlive a controller that is killed before it can write another.
    evidence = collector.evidence()
    files.write(run, manifest, evidence, criteria, judge(manifest, evidence, criteria, issues))
    beginning.hand_over(run, request)
    if settings.cache:
        input_cache.restore(run, manifest)
    by_name = {ready.stack.name: ready for ready in stacks}
    try:
        with RoundProgress() as progress:
            Rounds(
                dispatcher=Dispatcher(run, manifest, by_name, settings.timeouts, beginning.site_env(request)),
                collector=collector,
                launcher=LAUNCHERS[settings.launcher.name](),
                judge=lambda evidence: judge(manifest, evidence, criteria, issues),
                observer=progress,
            ).run()
    except KeyboardInterrupt:
        evidence = collector.evidence()
        files.write(run, manifest, evidence, criteria, judge(manifest, evidence, criteria, issues))
        say(f"Interrupted, and nothing is left running. To carry on, repeat the command with out={run.path}")
        return UNDECIDED
    return report.conclude(run, manifest, collector.evidence(), criteria)


def _fresh_folder(sweep: str | None) -> Path:
    stem = f"{Path(sweep or 'matrix').name}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not (path := Path("results", name)).exists())
