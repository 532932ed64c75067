"""The short verdict at the end of a run. It leads with what broke."""

from __future__ import annotations

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from runner.judge.verdict import BLOCKING, CellVerdict, Verdict
from runner.prose import count
from runner.report import costs, coverage, wording
from runner.store.manifest import Manifest

_ROWS_SHOWN = 16
_CELLS_NAMED = 3
_STORIES_IN_FULL = 3  # with more, those that decide nothing take a line each
_STYLES = {"QUALIFIED": "bold green", "NOT QUALIFIED": "bold red", "UNDECIDED": "bold yellow"}
_STYLES |= dict.fromkeys(BLOCKING, "red") | {"pass": "green", "fixed": "green", "skipped": "dim"}


def render(manifest: Manifest, verdict: Verdict) -> Group:
    parts: list[RenderableType] = []
    for candidate in manifest.candidates:
        cells = wording.cells_of(verdict, candidate)
        answer = wording.answer(cells)
        parts += ["", Text.assemble((answer, _STYLES[answer]), ": ", wording.subject(manifest, candidate))]
        parts += [Text(line) for line in (wording.tally(cells), *coverage.sentences(manifest, cells)[1:])]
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
    remarks = wording.caveats(verdict)
    if verdict.skipped:
        remarks.append(f"{count(len(verdict.skipped), 'combination')} left out; report.md says why.")
    return Group(*parts, *([""] * bool(remarks)), *(Text(f"Note: {remark}") for remark in remarks))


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
