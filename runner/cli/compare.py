"""The `compare` verb."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from runner.cli import report, run_options
from runner.compare import log_files, run_folders
from runner.errors import UsageError, choose_from
from runner.judge.judge import Criteria
from runner.plan import axes
from runner.plan.overrides import split_values

_SIDES = ("baseline", "candidate")
_OF_LOGS = ("repeats", "pattern", "series", "precision", *_SIDES)
_KEYS = ("out", "waivers", "bands", *_OF_LOGS)


def main(options: argparse.Namespace) -> int:
    """Makes a run folder of the two runs or logs, and judges it."""
    names = [word for word in options.words if "=" not in word or Path(word).exists()]
    settings = dict(word.lstrip("+").split("=", 1) for word in options.words if word not in names)
    for key in settings:
        if key.partition(".")[0] not in _KEYS:
            raise UsageError(f"compare does not take {key}=, and no file has that name. {choose_from(key, _KEYS)}")
    if len(names) != 2:
        raise UsageError(f"compare takes two runs or two logs, the baseline's first, and was given {len(names)}.")
    criteria = report.amend(
        Criteria(), [f"{key}={settings[key]}" for key in settings if key.startswith(("bands", "waivers"))]
    )
    run = run_options.named_folder(settings.get("out"), "compare")
    if run.holds_a_run():
        raise UsageError(f"out={run.path} holds a run already. Choose a new or empty folder.")
    run.check_free()

    first, second = map(run_folders.find, names)
    if first and second:
        if useless := [key for key in settings if key.partition(".")[0] in _OF_LOGS]:
            raise UsageError(f"{useless[0]}= is for logs. Two runs bring their own.")
        manifest = run_folders.store(run, names, first, second)
    elif first or second:
        of_a_run, other = names if first else reversed(names)
        raise UsageError(f"{of_a_run} is a run and {other} is not. Give two runs, or two logs.")
    else:
        manifest = log_files.store(run, names, _log_settings(settings))
    return report.conclude(run, manifest, criteria)


def _log_settings(settings: dict[str, str]) -> log_files.LogSettings:
    for key in settings:
        if key.partition(".")[0] in ("series", *_SIDES) and not re.fullmatch(r"(\w+\.)?series\.\w+", key):
            raise UsageError(f"compare does not take {key}=. To pick a series, write series.loss=NAME.")

    def under(prefix: str) -> dict[str, str]:
        return {key.removeprefix(prefix): name for key, name in settings.items() if key.startswith(prefix)}

    precision = "unknown"
    if "precision" in settings:
        precision = str(axes.BUILT_IN.parse("precision", settings["precision"], "compare"))
    return log_files.LogSettings(
        repeats=split_values(settings["repeats"]) if "repeats" in settings else [],
        pattern=settings.get("pattern"),
        series=under("series."),
        baseline_series=under("baseline.series."),
        candidate_series=under("candidate.series."),
        precision=precision,
    )
