"""The models of a run against the outcomes of their cells."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from dataclasses import dataclass

from runner.formatting import listing
from runner.judge import model_parts
from runner.judge.verdict import CellVerdict
from runner.plan import axes
from runner.report import wording
from runner.report.costs import Table
from runner.store.attempt import Evidence
from runner.store.manifest import Manifest

_MOST_SETUPS = 8  # with more, a model's cells share one column
_MOST_REMARKS = 3
_LONGEST_REMARK = 240


@dataclass(frozen=True)
class Row:
    """One model, trained for one task."""

    model: str
    architecture: str
    task: str
    parameters: str
    cells: list[list[CellVerdict]]  # in each of the setups
    remark: str  # what went wrong, or which of its parts went untested

    @property
    def worst_outcome(self) -> str:
        """Of the cells that ran, if any did."""
        cells = [cell for column in self.cells for cell in column]
        return wording.worst_first([cell for cell in cells if cell.outcome != "skipped"] or cells)[0].outcome


@dataclass(frozen=True)
class Architectures:
    """It has no rows unless the run has a shrunk model."""

    setups: list[str]  # the titles of the columns of cells
    rows: list[Row]

    def table(self) -> Table:
        """With each cell's outcome as a word."""
        rows = [
            [row.model, row.architecture, row.task, row.parameters, *map(_outcomes, row.cells), row.remark]
            for row in self.rows
        ]
        return Table("Architectures", ["Model", "Class", "Task", "Parameters", *self.setups, "Remark"], rows)

    def models_by_outcome(self) -> dict[str, list[str]]:
        """By the worst outcome among a model's cells, the models' names."""
        names = defaultdict(list)
        for row in self.rows:
            has_other_tasks = sum(other.model == row.model for other in self.rows) > 1
            names[row.worst_outcome].append(f"{row.model} ({row.task})" if has_other_tasks else row.model)
        return {outcome: names[outcome] for outcome in wording.OUTCOMES if outcome in names}


def of(manifest: Manifest, evidence: Evidence, cells: list[CellVerdict]) -> Architectures:
    """`cells` are those of one candidate."""
    if not _has_a_shrunk_model(manifest):
        return Architectures([], [])
    setup_of = _setups(cells)
    if not 1 < len(set(setup_of.values())) <= _MOST_SETUPS:
        setup_of = dict.fromkeys(setup_of, "Cells")
    setups = list(dict.fromkeys(setup_of.values()))

    by_model = defaultdict(list)
    for cell in cells:
        by_model[str(cell.axes["model"]), str(cell.axes["task"])].append(cell)
    rows = []
    for (model, task), its_cells in by_model.items():
        facts = evidence.model_facts(model, task)
        rows.append(
            Row(
                model=model,
                architecture=its_cells[0].architecture or "-",
                task=facts.get("task", "-" if task == "auto" else task),
                parameters=wording.figure(facts.get("parameters"), ",.0f"),
                cells=[[cell for cell in its_cells if setup_of[cell.id] == setup] for setup in setups],
                remark=_remark(manifest, evidence, its_cells),
            )
        )
    return Architectures(setups, rows)


def has_every_axis(manifest: Manifest, cells: list[CellVerdict]) -> bool:
    """Whether the table has a place for each cell, so that no other view of the matrix is needed."""
    return _has_a_shrunk_model(manifest) and len(set(_setups(cells).values())) <= _MOST_SETUPS


def _has_a_shrunk_model(manifest: Manifest) -> bool:
    return manifest.plan.is_built_in and any(model.shrink for model in manifest.plan.models.values())


def _setups(cells: list[CellVerdict]) -> dict[str, str]:
    """By cell id, a title for how it differs from the other cells of its model."""
    varied = [name for name in wording.varied_axes(cells) if name not in ("model", "task")]
    return {cell.id: _setup(cell, varied) for cell in cells}


def _setup(cell: CellVerdict, varied: list[str]) -> str:
    has_a_stage = cell.axes["parallel"] not in axes.WITHOUT_DEEPSPEED
    label = axes.BUILT_IN.label(cell.axes, [name for name in varied if has_a_stage or name != "zero_stage"])
    return label.replace("-", " ") or "default"


def _outcomes(cells: list[CellVerdict]) -> str:
    if len(cells) > 1:
        return wording.tally(cells)
    return cells[0].outcome if cells else "-"


def _remark(manifest: Manifest, evidence: Evidence, cells: list[CellVerdict]) -> str:
    sentences = list(dict.fromkeys(filter(None, map(_what_is_wrong, wording.worst_first(cells)))))[:_MOST_REMARKS]
    stack = next(stack for stack in manifest.candidates if stack.label == cells[0].candidate)
    ids = {cell.id for cell in cells}
    if parts := model_parts.untested([cell for cell in manifest.plan.cells if cell.id in ids], evidence, stack.name):
        sentences.append(f"Untested: {listing(parts)}.")
    return " ".join(sentences)


def _what_is_wrong(cell: CellVerdict) -> str:
    if cell.lead and cell.lead.explanations:
        return f"{cell.lead.explanations[0].title}."
    return textwrap.shorten(cell.lead.summary if cell.lead else cell.reason, _LONGEST_REMARK, placeholder=" ...")
