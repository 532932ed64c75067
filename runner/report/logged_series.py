"""What was made of the series that a command or two logs hold, as every form of the report shows it."""

from __future__ import annotations

import math

from runner.formatting import listing, percent
from runner.judge.verdict import CellVerdict, SeriesResult
from runner.report.costs import Table

_MAIN_CURVES = {"loss": "the loss", "grad_norm": "the gradient norm", "eval_loss": "an evaluation loss"}


def table(cells: list[CellVerdict]) -> Table:
    """A row for each series that was judged."""
    names_the_cell = len(cells) > 1
    rows = []
    for cell in cells:
        for series in cell.series:
            answer = "undecided" if cell.outcome == "incomplete" and series.answer == "agrees" else series.answer
            visible = "-" if series.answer == "differs" else _size(series.smallest_visible)
            row = [series.title, f"{series.points:,}", _signed(series.difference), visible, answer]
            rows.append([cell.id, *row] if names_the_cell else row)
    header = ["Series", "Points", "Difference", "Would have seen", "Answer"]
    note = "A curve's difference is over its last tenth. What would have been seen is the smallest lasting change."
    return Table("Logged series", ["Cell", *header] if names_the_cell else header, rows, note)


def what_a_pass_would_miss(cells: list[CellVerdict]) -> list[str]:
    """A sentence on the smallest lasting changes that every passing cell would have shown, if any cell passes."""
    passed = [series for cell in cells if cell.outcome in ("pass", "fixed") for series in cell.series]
    sizes = []
    for measure, title in _MAIN_CURVES.items():
        visible = [series.smallest_visible or 0.0 for series in passed if series.measure.partition(".")[0] == measure]
        if visible:
            sizes.append(f"{percent(max(visible))} in {title}")
    return [f"A lasting change of under {listing(sizes, 'or')} could have been missed."] if sizes else []


def costs_not_judged(cells: list[CellVerdict]) -> list[str]:
    """A sentence on speed and memory, if some cell has no series of them that could be compared."""
    judged = [cell for cell in cells if cell.series]
    lacking = []
    for signal, title in (("step_time", "speed"), ("memory", "memory")):
        if not judged or not all(_has(cell.series, signal) for cell in judged):
            lacking.append(title)
    return [f"No {listing(lacking, 'or')}, since no logged series of it could be compared."] if lacking else []


def _has(all_series: list[SeriesResult], signal: str) -> bool:
    return any(series.signal == signal for series in all_series)


def _size(fraction: float | None) -> str:
    return "-" if fraction is None or not math.isfinite(fraction) else percent(fraction)


def _signed(fraction: float | None) -> str:
    if fraction is None or not math.isfinite(fraction):
        return "-"
    if fraction >= 10:
        return f"{fraction + 1:,.0f}x"
    if abs(fraction) < 1e-6:
        return "0%"
    return f"{'+' if fraction > 0 else ''}{percent(fraction)}"
