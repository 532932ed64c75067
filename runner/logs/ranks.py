"""Takes apart a log that several ranks share, and makes one log of theirs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from .log import Curve, Log
from .names import is_a_loss_or_norm
from .repeated_steps import mean
from .table import Column, Table


def split(table: Table, loss_rows: Sequence[int]) -> list[Table]:
    """A table for each rank that logs a loss, the lowest first. That one also gets all the other rows."""
    rank_of_row = table.labels.get("rank", {})
    labels = {rank_of_row[row] for row in loss_rows if row in rank_of_row} if rank_of_row else set()
    if len(labels) < 2:
        return [table]
    index_of = {label: index for index, label in enumerate(sorted(labels, key=lambda label: (len(label), label)))}
    parts = [Table() for _ in labels]
    places = []  # of each row: the index of its part, and its row there
    for row in range(table.length):
        index = index_of.get(rank_of_row.get(row, ""), 0)
        places.append((index, parts[index].length))
        parts[index].length += 1
    for name, column in table.columns.items():
        by_part: dict[int, dict[int, float]] = defaultdict(dict)
        for row, value in zip(column.rows, column.values, strict=True):
            index, row_there = places[row]
            by_part[index][row_there] = value
        for index, by_row in by_part.items():
            parts[index].columns[name] = Column(list(by_row), list(by_row.values()))
    return parts


def merged(of_ranks: Sequence[Log]) -> Log:
    """The first rank's log, with the series that only another has, and with `with_every_rank` applied."""
    training = _with_a_real_loss(of_ranks)
    first = training[0]
    for log in of_ranks:
        first = replace(
            first,
            curves=log.curves | first.curves,
            names=log.names | first.names,
            resolution=log.resolution | first.resolution,
        )
    for name in first.curves:
        if name.endswith("_memory"):
            first = first.with_curve(name, _highest([log.curves[name] for log in of_ranks if name in log.curves]))
    note = f"A log holds {len(of_ranks)} ranks. The first is judged, their mean loss, their highest memory and any NaN."
    return with_every_rank(first, of_ranks).with_note(note)


def _highest(curves: Sequence[Curve]) -> Curve:
    highest: dict[int, float] = {}
    for curve in curves:
        for step, value in curve.points().items():
            highest[step] = max(value, highest.get(step, value))
    return Curve.of(highest)


def with_every_rank(log: Log, of_ranks: Sequence[Log]) -> Log:
    """`log` is one rank's. A value that is not finite counts on any rank, and the ranks' mean loss is a curve too."""
    for name, curve in log.curves.items():
        if is_a_loss_or_norm(name):
            non_finite: dict[int, float] = {}
            for rank_log in of_ranks:
                if name in rank_log.curves:
                    non_finite |= rank_log.curves[name].non_finite()
            if non_finite:
                log = log.with_curve(name, Curve.of(curve.points() | non_finite))

    training = _with_a_real_loss(of_ranks)
    if len(training) < 2:
        return log
    losses = [rank_log.curves["loss"].points() for rank_log in training]
    shared = set(losses[0]).intersection(*losses) - log.curves["loss"].non_finite().keys()
    if not shared:
        return log
    means = Curve.of({step: mean([curve[step] for curve in losses]) for step in shared})
    resolution = max(rank_log.resolution["loss"] for rank_log in training)
    return replace(log.with_curve("mean_rank_loss", means), resolution=log.resolution | {"mean_rank_loss": resolution})


def _with_a_real_loss(of_ranks: Sequence[Log]) -> Sequence[Log]:
    """With pipeline parallelism, torchtitan prints a constant negative loss on all but the last stage."""

    def is_a_placeholder(losses: Sequence[float]) -> bool:
        return losses[0] < 0 and len(set(losses)) == 1

    return [log for log in of_ranks if not is_a_placeholder(log.curves["loss"].values)] or of_ranks
