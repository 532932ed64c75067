"""The verdict on a run as it stands, which is never a pass while any of its work is left."""

from __future__ import annotations

from runner.judge import known_issues
from runner.judge.judge import Criteria, judge, unfinished
from runner.judge.verdict import Verdict
from runner.report import files
from runner.scheduler import stages
from runner.store.attempt import Evidence
from runner.store.collect import Collector
from runner.store.folder import RunFolder
from runner.store.manifest import Manifest


def current_verdict(manifest: Manifest, evidence: Evidence, criteria: Criteria) -> Verdict:
    """Judges what is stored, and marks the verdict as unfinished if tasks are still pending."""
    verdict = judge(manifest, evidence, criteria, known_issues.shipped())
    left = stages.remaining(manifest, evidence, verdict)
    return unfinished(verdict, manifest.plan, left) if left else verdict


def write_reports(
    run: RunFolder, manifest: Manifest, criteria: Criteria, collector: Collector | None = None, draw: str = ""
) -> Verdict:
    """Judges the run, and writes the verdict and the reports into its folder. `draw` names more cells to chart."""
    with run.reporting():
        evidence = (collector or Collector(run)).evidence()
        verdict = current_verdict(manifest, evidence, criteria)
        files.write(run, manifest, evidence, criteria, verdict, draw)
    return verdict
