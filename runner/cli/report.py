"""The `report` verb, and the end of every run."""

from __future__ import annotations

import argparse
from pathlib import Path

from runner.cli.console import show
from runner.errors import UsageError
from runner.judge import known
from runner.judge.judge import Criteria, judge
from runner.plan.record import validate
from runner.plan.settings import Bands
from runner.report import files, terminal
from runner.store.attempt import Evidence
from runner.store.collect import Collector
from runner.store.folder import RunFolder
from runner.store.manifest import Manifest


def main(options: argparse.Namespace) -> int:
    run = RunFolder(options.folder)
    manifest = run.manifest()
    criteria = _amend(files.stored_criteria(run), options.overrides)
    with run.owned():
        return conclude(run, manifest, Collector(run).evidence(), criteria)


def conclude(run: RunFolder, manifest: Manifest, evidence: Evidence, criteria: Criteria) -> int:
    verdict = judge(manifest, evidence, criteria, known.shipped())
    files.write(run, manifest, evidence, criteria, verdict)
    show(terminal.render(manifest, verdict))
    show(f"\nReport: {run.path / files.REPORT}")
    return verdict.exit_status


def read_waivers(path: str | None) -> list[known.Entry]:
    return known.read(Path(path).expanduser()) if path and path != "null" else []


def _amend(criteria: Criteria, overrides: list[str]) -> Criteria:
    bands: dict[str, object] = dict(criteria.bands)
    waivers = criteria.waivers
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        if key == "waivers":
            waivers = read_waivers(value)
        elif key.startswith("bands."):
            bands[key.removeprefix("bands.")] = None if value == "null" else value
        else:
            raise UsageError(f"'{override}' would need a new run. report takes only waivers= and bands.SIGNAL=.")
    return Criteria(bands=validate(Bands, bands, "bands").by_signal(), waivers=waivers)
