"""The outputs in a run folder, and the criteria that they were judged by."""

from __future__ import annotations

from runner.judge.judge import Criteria
from runner.judge.verdict import Verdict
from runner.report import junit, markdown
from runner.report.html import page
from runner.store import frames
from runner.store.attempt import Evidence
from runner.store.folder import RunFolder
from runner.store.manifest import Manifest

REPORT = "report.md"
PAGE = "report.html"
_VERDICT = "verdict.json"
_CRITERIA = "criteria.json"


def write(
    run: RunFolder, manifest: Manifest, evidence: Evidence, criteria: Criteria, verdict: Verdict, draw: str = ""
) -> None:
    run.write(_CRITERIA, criteria.model_dump_json(indent=1))
    run.write(_VERDICT, verdict.model_dump_json(indent=1))
    run.write(REPORT, markdown.render(manifest, verdict, evidence))
    run.write("junit.xml", junit.render(manifest, verdict, evidence))
    run.write(PAGE, page.render(run, manifest, verdict, evidence, criteria, draw))
    partial = run.path / ".metrics.parquet"
    frames.write(evidence, partial)
    partial.replace(run.path / "metrics.parquet")


def stored_criteria(run: RunFolder) -> Criteria:
    path = run.path / _CRITERIA
    return Criteria.model_validate_json(path.read_bytes()) if path.exists() else Criteria()


def stored_verdict(run: RunFolder) -> Verdict | None:
    path = run.path / _VERDICT
    if not path.exists():
        return None
    return Verdict.model_validate_json(path.read_bytes())
