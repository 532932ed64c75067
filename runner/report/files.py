"""The outputs in a run folder, and the criteria that they were judged by."""

from __future__ import annotations

import contextlib

from runner.errors import UsageError
from runner.judge.judge import Criteria
from runner.judge.verdict import Verdict
from runner.protocol.files import atomic_replace
from runner.protocol.version import FORMAT
from runner.report import junit, markdown
from runner.report.html import page
from runner.store import formats, frames
from runner.store.attempt import Evidence
from runner.store.folder import RunFolder
from runner.store.manifest import Manifest

REPORT = "report.md"
PAGE = "report.html"
_VERDICT = "verdict.json"
_JUNIT = "junit.xml"
_CRITERIA = "criteria.json"


def write(
    run: RunFolder, manifest: Manifest, evidence: Evidence, criteria: Criteria, verdict: Verdict, draw: str = ""
) -> None:
    """Writes the verdict into the run folder in every form. `draw` is a pattern of further cells to draw charts for.

    If that fails, as on a full disk, the reports are deleted, so that an earlier verdict is not taken for this one.
    """
    try:
        run.write(_CRITERIA, criteria.model_dump_json(indent=1))
        run.write(_VERDICT, verdict.model_dump_json(indent=1))
        run.write(REPORT, f"{markdown.render(manifest, verdict, evidence)}\n<!-- format {FORMAT} -->\n")
        run.write(_JUNIT, f"{junit.render(manifest, verdict, evidence)}<!-- format {FORMAT} -->\n")
        run.write(PAGE, f"{page.render(run, manifest, verdict, evidence, criteria, draw)}\n<!-- format {FORMAT} -->\n")
        with atomic_replace(run.path / "metrics.parquet") as partial:
            frames.write(evidence, partial)
    except BaseException:
        for name in (_VERDICT, REPORT, _JUNIT, PAGE):
            with contextlib.suppress(OSError):
                (run.path / name).unlink()
        raise


def stored_criteria(run: RunFolder) -> Criteria:
    """Reads the bands and waivers that the run was last judged by. Raises UsageError if their file is damaged."""
    path = run.path / _CRITERIA
    try:
        return Criteria.model_validate(formats.load(path)) if path.exists() else Criteria()
    except ValueError:
        raise UsageError(f"{path}, with the run's bands and waivers, is damaged. Repeat the run's command.") from None


def stored_verdict(run: RunFolder) -> Verdict | None:
    """Reads verdict.json. Returns None if it is missing or damaged."""
    try:
        return Verdict.model_validate(formats.load(run.path / _VERDICT))
    except (OSError, ValueError):
        return None
