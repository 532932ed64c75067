"""The `compare` verb."""

from __future__ import annotations

import argparse
from pathlib import Path

from runner.cli import report, run_options
from runner.compare import log_files, run_folders
from runner.errors import UsageError, choose_from
from runner.judge.judge import Criteria
from runner.plan import axes
from runner.plan.overrides import split_values

_OF_LOGS = ("repeats", "pattern", "series", "precision")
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
        precision = (
            str(axes.BUILT_IN.parse("precision", settings["precision"], "compare"))
            if "precision" in settings
            else "unknown"
        )
        repeats = split_values(settings["repeats"]) if "repeats" in settings else []
        if "series" in settings:
            raise UsageError("series= needs the measure that it picks a series for, as in series.loss=NAME.")
        series = {key.removeprefix("series."): name for key, name in settings.items() if key.startswith("series.")}
        manifest = log_files.store(run, names, repeats, settings.get("pattern"), series, precision)
    return report.conclude(run, manifest, criteria)
