"""Fills the page's templates. Jinja escapes all that they are given."""

from __future__ import annotations

import base64
import fnmatch
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import jinja2
from markupsafe import Markup

from runner.judge.assess import Assessor
from runner.judge.judge import Criteria
from runner.judge.references import References
from runner.judge.verdict import BLOCKING, CellVerdict, Verdict
from runner.launch import jobs as job_files
from runner.report import architectures, changes, costs, logged_series, next_step, rerun_commands, scope, wording
from runner.report.costs import Table
from runner.report.html import charts, details, grid, module_chart
from runner.report.html.charts import Chart
from runner.store.attempt import Evidence
from runner.store.folder import RunFolder
from runner.store.job_exit import JobExit
from runner.store.manifest import Manifest

_MAX_CELLS_DRAWN = 24  # each takes a third of a second and 100 kB
_FEW_CELLS = 8  # in a run of up to this many, the cells that pass are drawn too
_MAX_RATIOS_DRAWN = 30
_HERE = Path(__file__).parent
_MARKS = {
    "regression": "✕",
    "fail": "!",
    "flaky": "~",
    "incomplete": "?",
    "known": "K",
    "preexisting": "=",
    "fixed": "↑",
    "skipped": "\N{EN DASH}",
    "pass": "✓",
}


def render(
    run: RunFolder, manifest: Manifest, verdict: Verdict, evidence: Evidence, criteria: Criteria, draw: str = ""
) -> str:
    """Returns the text of report.html. `draw` is a pattern of further cells to draw charts for."""
    stacks = {stack.label: stack for stack in manifest.candidates}
    planned_cells = {cell.id: cell for cell in manifest.plan.cells}
    references = References(evidence, [stack.name for stack in manifest.stacks], manifest.plan)
    assessor = Assessor(references, manifest.plan.steps, criteria.bands)
    examples = _group_examples(manifest, verdict)

    def anchor(cell: CellVerdict) -> str:
        return f"{stacks[cell.candidate].name}.{cell.id}"

    def details_of(cell: CellVerdict) -> details.Details:
        sides = {side: "baseline" if side == "baseline" else stacks[cell.candidate].name for side in cell.stacks}
        modules = module_chart.for_cell(manifest, evidence, stacks[cell.candidate], cell)
        return replace(details.for_cell(cell, planned_cells[cell.id], sides, evidence, assessor), modules=modules)

    environment = jinja_environment()
    environment.filters["anchor"] = anchor
    environment.globals |= {
        "manifest": manifest,
        "verdict": verdict,
        "evidence": evidence,
        "criteria": criteria,
        "stacks": stacks,
        "example_anchors": {anchor(cell) for cell in examples},
        "details": {anchor(cell): details_of(cell) for cell in _cells_to_draw(verdict, examples, draw)},
        "counts": Counter(cell.outcome for cell in verdict.cells),
        "code_changes": changes,
        "stack_facts": {stack.name: evidence.stack_facts(stack.name) for stack in manifest.stacks},
        "changes": {stack.name: evidence.changes(stack.name) for stack in manifest.stacks},
        "jobs": _jobs_table(run),
    }
    return environment.get_template("page.html.jinja").render()


def jinja_environment() -> jinja2.Environment:
    """Sets up the templates with all that is the same for every run."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = (_HERE / "page.js").read_text(encoding="utf-8")
    environment.filters["figure"] = wording.figure
    environment.globals |= {
        "wording": wording,
        "architectures": architectures,
        "scope": scope,
        "costs": costs,
        "logged_series": logged_series,
        "grid": grid,
        "next_step": next_step,
        "rerun_commands": rerun_commands,
        "marks": _MARKS,
        "cost_charts": _cost_charts,
        "style": Markup((_HERE / "page.css").read_text(encoding="utf-8")),
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    return environment


def _group_examples(manifest: Manifest, verdict: Verdict) -> list[CellVerdict]:
    """Lists the cell that the Findings section shows for each group."""
    examples = []
    for candidate in manifest.candidates:
        for summary in wording.group_summaries(verdict, candidate):
            if summary.example.findings:
                examples.append(summary.example)
    return examples


def _cells_to_draw(verdict: Verdict, examples: list[CellVerdict], pattern: str) -> list[CellVerdict]:
    """Chooses the most important cells up to a limit, and then all that match the user's pattern."""
    by_importance = sorted(examples, key=lambda cell: cell.outcome not in BLOCKING)
    by_importance += [cell for cell in wording.worst_first(verdict.cells) if cell.findings]
    if len(verdict.cells) <= _FEW_CELLS:
        by_importance += verdict.cells
    requested = [cell for cell in verdict.cells if fnmatch.fnmatchcase(cell.id, pattern)]
    return _distinct(_distinct(by_importance)[:_MAX_CELLS_DRAWN] + requested)


def _distinct(cells: list[CellVerdict]) -> list[CellVerdict]:
    return list({id(cell): cell for cell in cells}.values())


def _cost_charts(cells: list[CellVerdict]) -> Iterator[Chart]:
    for title in ("Step time", "Peak device memory", "Peak host memory"):
        rows = [(cell.id, ratio) for cell in cells for ratio in cell.ratios if ratio.title == title]
        if any(ratio.low != ratio.high for _, ratio in rows):
            yield charts.ratios(title, sorted(rows, key=lambda row: -row[1].ratio)[:_MAX_RATIOS_DRAWN])
    series = itertools.groupby(costs.scaling_points(cells), lambda point: point.series)
    for _, points in itertools.islice(series, _MAX_CELLS_DRAWN):
        yield charts.scaling(list(points))


def _jobs_table(run: RunFolder) -> Table:
    rows = []
    for job in job_files.read_all(run):
        job_exit = JobExit.read(job.folder)
        job_id = job_exit.id if job_exit and job_exit.id else "-"
        state = str(job_exit) if job_exit else "has not ended"
        rows.append([job.name, job.launcher, job_id, f"{job.nodes} x {job.procs_per_node}", state])
    return Table("Jobs", ["Job", "Launcher", "Id", "Nodes x ranks", "Ending"], rows)
