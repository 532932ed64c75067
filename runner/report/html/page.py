"""Fills the page's templates. Jinja escapes all that they are given."""

from __future__ import annotations

import base64
import fnmatch
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import jinja2
from markupsafe import Markup

from runner.judge.assess import Assessor
from runner.judge.judge import Criteria
from runner.judge.references import References
from runner.judge.verdict import BLOCKING, CellVerdict, Verdict
from runner.launch import jobs as job_files
from runner.report import costs, rerun_commands, scope, wording
from runner.report.costs import Table
from runner.report.html import charts, details, grid
from runner.report.html.charts import Chart
from runner.store.attempt import Evidence
from runner.store.folder import RunFolder
from runner.store.job_exit import JobExit
from runner.store.manifest import Manifest

MOST_DRAWN = 24  # cells; each takes a third of a second and 100 kB
_FEW_CELLS = 8  # up to which those that pass are drawn too
_MOST_ROWS_DRAWN = 30
_HERE = Path(__file__).parent
_MARKS = {
    "regression": "✕",
    "fail": "!",
    "flaky": "~",
    "incomplete": "?",
    "known": "K",
    "preexisting": "=",
    "fixed": "↑",
}
_MARKS |= {"skipped": "\N{EN DASH}", "pass": "✓"}


def render(
    run: RunFolder, manifest: Manifest, verdict: Verdict, evidence: Evidence, criteria: Criteria, draw: str = ""
) -> str:
    stacks = {stack.label: stack for stack in manifest.candidates}
    cells = {cell.id: cell for cell in manifest.plan.cells}
    stories = [story for candidate in manifest.candidates for story in wording.stories(verdict, candidate)]
    assessor = Assessor(
        References(evidence, [one.name for one in manifest.stacks], manifest.plan), manifest.plan.steps, criteria.bands
    )

    def anchor(cell: CellVerdict) -> str:
        return f"{stacks[cell.candidate].name}.{cell.id}"

    def in_detail(cell: CellVerdict) -> details.Details:
        sides = {side: "baseline" if side == "baseline" else stacks[cell.candidate].name for side in cell.stacks}
        return details.of(cell, cells[cell.id], sides, evidence, assessor)

    script = (_HERE / "page.js").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": wording.figure, "anchor": anchor}
    environment.globals |= {
        "wording": wording,
        "scope": scope,
        "costs": costs,
        "grid": grid,
        "rerun_commands": rerun_commands,
    }
    environment.globals |= {
        "manifest": manifest,
        "verdict": verdict,
        "evidence": evidence,
        "criteria": criteria,
        "stacks": stacks,
        "marks": _MARKS,
        "blocking": BLOCKING,
        "told": {anchor(story.example) for story in stories if story.example.findings},
        "details": {anchor(cell): in_detail(cell) for cell in _to_draw(verdict, stories, draw)},
        "counts": Counter(cell.outcome for cell in verdict.cells),
        "surveys": {stack.name: evidence.stack_facts(stack.name) for stack in manifest.stacks},
        "changes": {stack.name: evidence.changes(stack.name) for stack in manifest.stacks},
        "jobs": _jobs(run),
        "cost_charts": _cost_charts,
        "style": Markup((_HERE / "page.css").read_text(encoding="utf-8")),
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    return environment.get_template("page.html.jinja").render()


def _to_draw(verdict: Verdict, stories: list[wording.Story], pattern: str) -> list[CellVerdict]:
    """One of each kind first, and whatever the user has asked for."""
    wrong = [cell for cell in wording.worst_first(verdict.cells) if cell.findings]
    first = sorted(
        (story.example for story in stories if story.example.findings), key=lambda one: one.outcome not in BLOCKING
    )
    usual = {id(cell): cell for cell in (*first, *wrong, *verdict.cells * (len(verdict.cells) <= _FEW_CELLS))}
    asked = {id(cell): cell for cell in verdict.cells if fnmatch.fnmatchcase(cell.id, pattern)}
    return list((dict(itertools.islice(usual.items(), MOST_DRAWN)) | asked).values())


def _cost_charts(cells: list[CellVerdict]) -> Iterator[Chart]:
    for title in ("Step time", "Peak device memory", "Peak host memory"):
        rows = [(cell.id, ratio) for cell in cells for ratio in cell.ratios if ratio.title == title]
        if any(ratio.low != ratio.high for _, ratio in rows):
            yield charts.ratios(title, sorted(rows, key=lambda row: -row[1].ratio)[:_MOST_ROWS_DRAWN])
    series = itertools.groupby(costs.scaling(cells), lambda point: point.series)
    yield from (charts.scaling(list(points)) for _, points in itertools.islice(series, MOST_DRAWN))


def _jobs(run: RunFolder) -> Table:
    rows = []
    for job in job_files.stored(run):
        ending = JobExit.read(job.folder)
        shape = f"{job.nodes} x {job.procs_per_node}"
        rows.append([job.name, job.launcher, (ending and ending.id) or "-", shape, str(ending or "has not ended")])
    return Table("Jobs", ["Job", "Launcher", "Id", "Nodes x ranks", "Ending"], rows)
