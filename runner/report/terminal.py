"""The short verdict at the end of a run. It leads with what broke."""

from __future__ import annotations

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from runner.judge.verdict import BLOCKING, CellVerdict, Verdict
from runner.report import costs, scope, wording
from runner.store.attempt import Evidence
from runner.store.manifest import Manifest, Stack

_ROWS_SHOWN = 16
_CELLS_NAMED = 3
_UNTESTED_SHOWN = 8
_STORIES_IN_FULL = 3  # with more, those that decide nothing take a line each
_STYLES = {"QUALIFIED": "bold green", "NOT QUALIFIED": "bold red", "UNDECIDED": "bold yellow"}
_STYLES |= dict.fromkeys(BLOCKING, "red") | {"pass": "green", "fixed": "green", "skipped": "dim"}


def render(manifest: Manifest, verdict: Verdict, evidence: Evidence) -> Group:
    parts: list[RenderableType] = []
    for candidate in manifest.candidates:
        cells = wording.cells_of(verdict, candidate)
        answer = wording.answer(verdict, candidate)
        subject = wording.subject(manifest, candidate) + wording.reservations(verdict, candidate)
        parts += ["", Text.assemble((answer, _STYLES[answer]), ": ", subject)]
        parts += [Text(wording.tally(cells)), Text(scope.sentence(manifest, evidence))]
        parts += _untested(verdict, candidate)
        stories = wording.stories(verdict, candidate)
        for story in stories:
            group = story.group
            if len(stories) > _STORIES_IN_FULL and not story.blocks and group.outcome != "incomplete":
                parts += [Text.assemble("\n", _outcome(group.outcome), f" ({len(group.cells)}): ", story.in_brief)]
                continue
            more = len(group.cells) - _CELLS_NAMED
            named = ", ".join(group.cells[:_CELLS_NAMED]) + (f" and {more} more" if more > 0 else "")
            parts += ["", Text.assemble(_outcome(group.outcome), ": ", group.condition)]
            parts += [_indented(sentence) for sentence in (*story.sentences, f"Cells: {named}")]
        if len(cells) <= _ROWS_SHOWN:
            parts += ["", _table(cells)]
            parts += [
                part for table in costs.tables(manifest, cells) if table.title != "Timed runs" for part in _costs(table)
            ]
        parts += _unchecked_issues(manifest, verdict, candidate)
    parts += ["", Text("Not covered:"), *map(_indented, scope.not_covered(manifest, verdict))]
    remarks = wording.caveats(verdict)
    return Group(*parts, *([""] * bool(remarks)), *(Text(f"Note: {remark}") for remark in remarks))


def _untested(verdict: Verdict, candidate: Stack) -> list[RenderableType]:
    gaps = scope.untested(verdict, candidate)
    if not gaps:
        return []
    lines = [f"{gap.name}: {gap.reason}" for gap in gaps[:_UNTESTED_SHOWN]]
    if gaps[_UNTESTED_SHOWN:]:
        lines.append(f"And {len(gaps) - _UNTESTED_SHOWN} more, which report.md lists.")
    return ["", Text("Named, and not tested:", "yellow"), *map(_indented, [*lines, scope.how_to_waive(gaps)])]


def _unchecked_issues(manifest: Manifest, verdict: Verdict, candidate: Stack) -> list[RenderableType]:
    parts: list[RenderableType] = []
    for issue, command in scope.unchecked_issues(manifest, verdict, candidate):
        parts += [_indented(issue), Text(f"    To test it: {command}", overflow="ignore", no_wrap=True)]
    return ["", Text("Known issues that the candidate brings, and no cell covers:", "yellow"), *parts] if parts else []


def _table(cells: list[CellVerdict]) -> Table:
    sides = list(cells[0].stacks)
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("cell", overflow="fold")
    table.add_column("outcome")
    for title in ("last loss", "tokens/s"):
        table.add_column(title, justify="right")
    for cell in cells:
        losses = " -> ".join(wording.figure(cell.stacks[side].last_loss, ".4f") for side in sides)
        speeds = " -> ".join(wording.figure(cell.stacks[side].tokens_per_second, ",.0f") for side in sides)
        table.add_row(Text(cell.id), _outcome(cell.outcome), losses, speeds)
    return table


def _costs(given: costs.Table) -> list[RenderableType]:
    table = Table(*map(str.lower, given.header), box=None, pad_edge=False, header_style="dim")
    for row in given.rows:
        table.add_row(*map(Text, row))
    return ["", table, *[Text(given.note, "dim")] * bool(given.note)]


def _outcome(outcome: str) -> Text:
    return Text(outcome, _STYLES.get(outcome, "yellow"))


def _indented(sentence: str) -> Padding:
    return Padding(Text(sentence), (0, 0, 0, 2), expand=False)
