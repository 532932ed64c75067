"""The `report` verb, and the end of every run."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path

from runner.cli.console import show
from runner.config.record import validate
from runner.config.settings import BandSettings
from runner.errors import UsageError, require_a_cell
from runner.formatting import listing
from runner.judge import known_issues
from runner.judge.judge import Criteria
from runner.judge.verdict import Verdict
from runner.report import files, tables, terminal
from runner.scheduler import job_cleanup
from runner.scheduler.job_inspector import JobInspector
from runner.scheduler.run_verdict import current_verdict, write_reports
from runner.store.attempt import Evidence
from runner.store.collect import Collector
from runner.store.folder import RunFolder
from runner.store.manifest import Manifest


def main(options: argparse.Namespace) -> int:
    """Judges a stored run again, with any new bands and waivers, and rewrites its reports."""
    run = RunFolder(options.folder)
    manifest = run.manifest()
    criteria = amend(files.stored_criteria(run), options.overrides)
    if options.draw:
        require_a_cell(options.draw, [cell.id for cell in manifest.plan.cells], "--draw ")
    if job_cleanup.unended(run):
        # A folder that was copied off its cluster is still judged.
        with contextlib.suppress(UsageError), JobInspector(run) as inspector:
            inspector.live()
    try:
        status = conclude(run, manifest, criteria, draw=options.draw)
        if options.csv:
            written = tables.write_csv(tables.Run(run.path, current_verdict))
            show(f"Tables: {listing(path.name for path in written)}, beside it")
        return status
    except PermissionError:
        raise UsageError(f"{run.path} cannot be written. `status` shows its verdict, or copy the folder.") from None


def conclude(
    run: RunFolder, manifest: Manifest, criteria: Criteria, collector: Collector | None = None, draw: str = ""
) -> int:
    """Writes the reports, prints the verdict, and returns its exit status."""
    collector = collector or Collector(run)
    verdict = write_reports(run, manifest, criteria, collector, draw)
    show_verdict(run, manifest, verdict, collector.evidence())
    return verdict.exit_status


def show_verdict(run: RunFolder, manifest: Manifest, verdict: Verdict, evidence: Evidence) -> None:
    """Prints the short verdict, and where the reports are."""
    show(terminal.render(manifest, verdict, evidence))
    show(f"\nReport: {run.path / files.PAGE}, and {files.REPORT} beside it")


def read_waivers(path: str | None) -> list[known_issues.KnownIssue]:
    """The entries of the file that `waivers=` names, if it names one."""
    return known_issues.read(Path(path).expanduser()) if path and path != "null" else []


def amend(criteria: Criteria, overrides: list[str]) -> Criteria:
    """Applies `waivers=` and `bands.SIGNAL=`. Raises `UsageError` for any other override."""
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
    return criteria.model_copy(update={"bands": validate(BandSettings, bands, "bands").by_signal(), "waivers": waivers})
