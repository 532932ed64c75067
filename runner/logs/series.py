"""Chooses, for each measure, the one series of a table that stands for it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from .errors import LogError, NoLossError
from .names import COUNTERS, EVALUATION_WORDS
from .options import CHOSEN, Options
from .table import Column, Table

_NAMES_IN_A_MESSAGE = 20
# Trainer's closing line holds these, for the whole run. They are no points of a curve.
_OF_THE_WHOLE_RUN = ("train_loss", "train_samples_per_second", "train_steps_per_second", "train_tokens_per_second")
_MOST_SUMMARIES = 3  # one for each time that the run was started


def choose(table: Table, options: Options) -> dict[str, list[str]]:
    """By measure, the names of its series, the best first. Raises `LogError` if there is no loss, or two."""
    by_measure = defaultdict(list)
    for name in table.columns:
        if found := options.meaning(name):
            by_measure[found.measure].append((found.priority, name))
    if "loss" not in by_measure:
        raise NoLossError.among([*table.columns, *table.other_names][:_NAMES_IN_A_MESSAGE], options.setting)
    groups = [measure for measure in by_measure if measure.startswith("lr.")]
    if len(groups) == 1 and "lr" not in by_measure:
        by_measure["lr"] = by_measure.pop(groups[0])

    chosen = {}
    for measure, candidates in by_measure.items():
        longest = max(len(table.columns[name].rows) for _, name in candidates)
        # A much shorter series is a summary, or a stray line, however it is spelt.
        full = [pair for pair in candidates if pair[0] == CHOSEN or 2 * len(table.columns[pair[1]].rows) > longest]
        full.sort(key=lambda pair: (pair[0], -len(table.columns[pair[1]].rows)))
        if measure in ("loss", "grad_norm", "eval_loss") and len(full) > 1 and full[0][0] == full[1][0]:
            _check_alike(table, measure, full[0][1], full[1][1], options.setting)
        chosen[measure] = list(dict.fromkeys(name for _, name in [*full, *sorted(candidates)]))
    return chosen


def _check_alike(table: Table, measure: str, first: str, second: str, setting: str) -> None:
    if repr(table.columns[first].values) != repr(table.columns[second].values):  # so that NaN equals NaN
        raise LogError(f"both {first} and {second} could be its {measure}. Pick one with {setting}.{measure}=NAME")


def without_summaries(table: Table) -> Table:
    """Takes out Trainer's figures for the whole run, which are spelt as curves might be."""
    run_times = sum(len(column.rows) for name, column in table.columns.items() if name.endswith("train_runtime"))
    summaries = []
    for name, column in table.columns.items():
        most_points = min(run_times, _MOST_SUMMARIES) if name.endswith("loss") else run_times
        if name.endswith(_OF_THE_WHOLE_RUN) and len(column.rows) <= most_points:
            summaries.append(name)
    columns = {name: column for name, column in table.columns.items() if name not in summaries}
    return replace(table, columns=columns, other_names=[*table.other_names, *summaries])


def with_evaluations_apart(table: Table, options: Options) -> Table:
    """In rows that are labelled as an evaluation's, the loss is that evaluation's, and no other measure counts.

    A row that names its dataset gives that name to its evaluation's loss.
    """
    splits = {row: split for row, split in table.labels.get("split", {}).items() if _is_an_evaluation(split)}
    datasets = table.labels.get("dataset", {})
    if not splits and not datasets:
        return table
    points: dict[str, dict[int, float]] = defaultdict(dict)
    for name, column in table.columns.items():
        found = options.meaning(name)
        measure = found.measure if found else ""
        for row, value in zip(column.rows, column.values, strict=True):
            dataset = f" {datasets[row]}" if row in datasets else ""
            if measure.startswith("eval_loss"):
                points[name if found and found.priority == CHOSEN else f"{name}{dataset}"][row] = value
            elif row not in splits or measure in COUNTERS:
                points[name][row] = value
            elif measure == "loss":
                points[f"{splits[row]} loss{dataset}"][row] = value
    columns = {name: Column(sorted(by_row), [by_row[row] for row in sorted(by_row)]) for name, by_row in points.items()}
    return replace(table, columns=columns)


def _is_an_evaluation(split: str) -> bool:
    return split.startswith((*EVALUATION_WORDS, "test"))
