"""The short verdict at the end of a run. It leads with what broke."""

from __future__ import annotations

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from runner.judge.verdict import BLOCKING, CellVerdict, Verdict
from runner.report import architectures, changes, costs, logged_series, next_step, scope, wording
from runner.store.attempt import Evidence
from runner.store.manifest import Manifest, Stack

_MAX_TABLE_ROWS = 16
_MAX_CELLS_NAMED = 3
_MAX_UNTESTED = 8
_MAX_NOTES = 12
_MAX_MODELS_NAMED = 50
_MAX_GROUPS_IN_FULL = 3  # with more, those that decide nothing take a line each
_STYLES = {"QUALIFIED": "bold green", "NOT QUALIFIED": "bold red", "UNDECIDED": "bold yellow"}
_STYLES |= dict.fromkeys(BLOCKING, "red") | {"pass": "green", "fixed": "green", "skipped": "dim"}


def render(manifest: Manifest, verdict: Verdict, evidence: Evidence) -> Group:
    """Builds the verdict for rich to print: a part for each candidate, and then what was not covered."""
    parts: list[RenderableType] = []
    for candidate in manifest.candidates:
        parts += _headline(manifest, verdict, evidence, candidate)
        parts += _untested(verdict, candidate)
        parts += _groups(verdict, candidate)
        parts += _next_step(manifest, verdict, candidate)
        parts += _tables(manifest, wording.cells_of(verdict, candidate))
        parts += _architectures(manifest, evidence, wording.cells_of(verdict, candidate))
        parts += _unchecked_issues(manifest, verdict, candidate)
        if about_changes := changes.sentences(verdict, candidate):
            parts += ["", Text("What changed, and how much of it was run:"), *map(_indented, about_changes)]
    parts += ["", Text("Not covered:")]
    parts += [_indented(sentence) for sentence in scope.not_covered(manifest, verdict)]
    if caveats := wording.caveats(verdict):
        parts.append("")
        parts += [Text(f"Note: {caveat}") for caveat in caveats[:_MAX_NOTES]]
        if caveats[_MAX_NOTES:]:
            parts.append(Text(f"And {len(caveats) - _MAX_NOTES} more notes, which the reports have."))
    if verdict.newest_qualified:
        parts += ["", Text(f"{wording.title(manifest, verdict)}. {wording.newest_qualified(verdict)}", "bold")]
    return Group(*parts)


def _headline(manifest: Manifest, verdict: Verdict, evidence: Evidence, candidate: Stack) -> list[RenderableType]:
    answer = wording.answer(verdict, candidate)
    subject = wording.subject(manifest, candidate) + wording.reservations(verdict, candidate)
    finding = wording.headline_finding(verdict, candidate)
    return [
        "",
        Text.assemble((answer, _STYLES[answer]), ": ", subject),
        *([Text(finding, "bold")] if finding else []),
        Text(wording.tally(wording.cells_of(verdict, candidate))),
        Text(scope.sentence(manifest, evidence, wording.cells_of(verdict, candidate))),
    ]


def _groups(verdict: Verdict, candidate: Stack) -> list[RenderableType]:
    parts: list[RenderableType] = []
    summaries = wording.group_summaries(verdict, candidate)
    headline = wording.headline_finding(verdict, candidate)
    for summary in summaries:
        group = summary.group
        affects_verdict = summary.blocks or group.outcome == "incomplete"
        if len(summaries) > _MAX_GROUPS_IN_FULL and not affects_verdict:
            parts.append(Text.assemble("\n", _outcome(group.outcome), f" ({len(group.cells)}): ", summary.short_text))
            continue
        cell_ids = ", ".join(group.cells[:_MAX_CELLS_NAMED])
        if len(group.cells) > _MAX_CELLS_NAMED:
            cell_ids += f" and {len(group.cells) - _MAX_CELLS_NAMED} more"
        parts += ["", Text.assemble(_outcome(group.outcome), ": ", group.condition)]
        sentences = [sentence for sentence in summary.sentences if sentence != headline or summaries[1:]]
        parts += [_indented(sentence) for sentence in (*sentences, f"Cells: {cell_ids}")]
    return parts


def _next_step(manifest: Manifest, verdict: Verdict, candidate: Stack) -> list[RenderableType]:
    step = next_step.of(manifest, verdict, candidate)
    if step is None:
        return []
    parts: list[RenderableType] = ["", Text(f"Next: {step.sentence}")]
    if step.command:
        parts.append(Text(f"    {step.command}", overflow="ignore", no_wrap=True))
    return parts


def _tables(manifest: Manifest, cells: list[CellVerdict]) -> list[RenderableType]:
    if len(cells) > _MAX_TABLE_ROWS:
        return []
    parts: list[RenderableType] = [] if manifest.plan.logs else ["", _cell_table(cells, manifest.plan.is_built_in)]
    for table in costs.tables(manifest, cells):
        if table.title not in (costs.TIMED_RUNS, costs.GROWTH):
            parts += _cost_table(table)
    series = logged_series.table([cell for cell in cells if not cell.ran])  # probes see far more than a log
    if 0 < len(series.rows) <= _MAX_TABLE_ROWS:
        parts += _cost_table(series)
    return parts


def _architectures(manifest: Manifest, evidence: Evidence, cells: list[CellVerdict]) -> list[RenderableType]:
    """In place of the table of cells, where that would be too long."""
    models = architectures.of(manifest, evidence, cells)
    if len(cells) <= _MAX_TABLE_ROWS or len(models.rows) < 2:
        return []
    parts: list[RenderableType] = ["", Text("Models, by their worst outcome:")]
    for outcome, names in models.models_by_outcome().items():
        shown = ", ".join(names[:_MAX_MODELS_NAMED]) + (", ..." if names[_MAX_MODELS_NAMED:] else "")
        parts.append(Padding(Text.assemble(_outcome(outcome), f" ({len(names)}): ", shown), (0, 0, 0, 2), expand=False))
    return parts


def _untested(verdict: Verdict, candidate: Stack) -> list[RenderableType]:
    gaps = scope.untested(verdict, candidate)
    if not gaps:
        return []
    lines = [f"{gap.name}: {gap.reason}" for gap in gaps[:_MAX_UNTESTED]]
    if len(gaps) > _MAX_UNTESTED:
        lines.append(f"And {len(gaps) - _MAX_UNTESTED} more, which report.md lists.")
    return ["", Text("Named, and not tested:", "yellow"), *map(_indented, [*lines, scope.how_to_waive(gaps)])]


def _unchecked_issues(manifest: Manifest, verdict: Verdict, candidate: Stack) -> list[RenderableType]:
    parts: list[RenderableType] = []
    for issue, command in scope.unchecked_issues(manifest, verdict, candidate):
        parts += [_indented(issue), Text(f"    To test it: {command}", overflow="ignore", no_wrap=True)]
    if not parts:
        return []
    return ["", Text("Known issues that the candidate brings, and no cell covers:", "yellow"), *parts]


def _cell_table(cells: list[CellVerdict], with_speeds: bool) -> Table:
    sides = list(cells[0].stacks)
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("cell", overflow="fold")
    table.add_column("outcome")
    for title in ("last loss", "tokens/s") if with_speeds else ("last loss",):
        table.add_column(title, justify="right")
    for cell in cells:
        losses = " -> ".join(wording.figure(cell.stacks[side].last_loss, ".4f") for side in sides)
        speeds = " -> ".join(wording.figure(cell.stacks[side].tokens_per_second, ",.0f") for side in sides)
        table.add_row(Text(cell.id), _outcome(cell.outcome), losses, *([speeds] if with_speeds else []))
    return table


def _cost_table(data: costs.Table) -> list[RenderableType]:
    table = Table(*(title.lower() for title in data.header), box=None, pad_edge=False, header_style="dim")
    for row in data.rows:
        table.add_row(*(Text(entry) for entry in row))
    parts: list[RenderableType] = ["", table]
    if data.note:
        parts.append(Text(data.note, "dim"))
    return parts


def _outcome(outcome: str) -> Text:
    return Text(outcome, _STYLES.get(outcome, "yellow"))


def _indented(sentence: str) -> Padding:
    return Padding(Text(sentence), (0, 0, 0, 2), expand=False)
