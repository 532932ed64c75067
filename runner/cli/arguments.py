"""The verbs, their options and their help."""

from __future__ import annotations

import argparse
import itertools
import sys
from dataclasses import dataclass
from pathlib import Path

from runner.errors import UsageError, choose_from

_TAKE_A_VALUE = (
    "--config-dir",
    "-cd",
    "--cells",
    "--draw",
    "--cell",
    "--signal",
    "--repo",
    "--jobs",
    "--repeats",
    "--older-than",
    "--python-version",
    "--platform",
    "--installed",
    "--with",
)
_DONE = "0 done, 2 bad usage, 3 interrupted"
_STATUSES = {
    **dict.fromkeys(("run", "report", "status", "compare"), "0 qualified, 1 not qualified, 2 bad usage, 3 undecided"),
    **dict.fromkeys(("bisect", "minimize"), "0 found, 2 bad usage, 3 no finding, or no answer"),
    "upgrade": "0 an answer, which may be to stay put, 2 bad usage, 3 no answer",
    "doctor": "0 the site works, 1 it does not, 2 bad usage, 3 interrupted",
}
_PINS = "+sweep=hpz baseline.deepspeed=0.18.2 candidate.deepspeed=0.18.3"


@dataclass(frozen=True)
class _Verb:
    does: str
    example: str
    takes_a_folder: bool = False


# Each is the module of that name, imported on demand so that help and mistakes answer at once.
VERBS = {
    "run": _Verb("Plans, launches, judges and reports. The same command with the same out= carries on.", _PINS),
    "upgrade": _Verb(
        "Finds the newest versions that qualify for a job, a config or a sweep.",
        "ds_config=mine.json baseline.python=venv/bin/python candidate.deepspeed='<0.21'",
    ),
    "plan": _Verb("Shows the cells, skips and jobs of a run, and starts nothing.", "+sweep=offload --json"),
    "build": _Verb("Builds the stacks' environments or images ahead of time.", _PINS.partition(" ")[2]),
    "bundle": _Verb("Gathers the runner and the stacks' wheels, for a machine with no network.", f"offline {_PINS}"),
    "doctor": _Verb("Runs a small job that checks a site, and names what to fix.", "launcher=slurm site=mine"),
    "status": _Verb("Shows a run's jobs, and its verdict so far.", "results/mine", True),
    "logs": _Verb("Shows the logs of a run's jobs, or of the cells named.", "results/mine '*hpz2*' --follow", True),
    "cancel": _Verb("Ends a run's jobs, and keeps what they finished.", "results/mine", True),
    "report": _Verb("Judges a run folder again and rewrites its reports.", "results/mine waivers=waivers.yaml", True),
    "history": _Verb("Follows each cell through many runs, and marks where it changed.", "results --cells '*hpz2*'"),
    "compare": _Verb("Judges two runs, or two training logs, that already exist.", "old/trainer_state.json new.csv"),
    "bisect": _Verb("Runs, then finds the package, release or commit at which a finding began or ended.", _PINS),
    "minimize": _Verb("Runs, shrinks a failing cell to what it needs, and writes a reproducer.", _PINS),
    "cache": _Verb("Lists the cache of stacks, images and results, or prunes it.", "prune --older-than 14"),
}


def program() -> str:
    """The command as the user typed it, for help and hints."""
    return "qualify" if Path(sys.argv[0]).name == "qualify" else "python -m runner"


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1")
    return int(text)


def _days(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a number of days")
    return float(text)


def parse(arguments: list[str]) -> tuple[str, argparse.Namespace]:
    """The verb and its options. The verb may stand anywhere, and is `run` if there is none."""
    typed_verb = _first_plain_word(arguments)
    verb = "run" if typed_verb is None else typed_verb
    if verb not in VERBS:
        raise UsageError(f"'{verb}' is neither a verb nor a KEY=VALUE override. {choose_from(verb, VERBS)}")
    if typed_verb:
        arguments.remove(verb)
    parser = argparse.ArgumentParser(
        prog=f"{program()} {typed_verb or '[VERB]'}",
        description=VERBS[verb].does if typed_verb else _overview(),
        epilog=f"example:\n  {program()} {verb} {VERBS[verb].example}\n\nexit status: {_STATUSES.get(verb, _DONE)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    _add_options(parser, verb)
    return verb, parser.parse_intermixed_args(arguments)


def _first_plain_word(arguments: list[str]) -> str | None:
    """The first that is not an override, an option, or an option's value."""
    for previous, word in itertools.pairwise(["", *arguments]):
        if "=" not in word and not word.startswith(("-", "+", "~")) and previous not in _TAKE_A_VALUE:
            return word
    return None


def _overview() -> str:
    verbs = "".join(f"  {name:9}{verb.does}\n" for name, verb in VERBS.items())
    return f"Qualifies one training stack against another.\n\nverbs:\n{verbs}"


def _add_options(parser: argparse.ArgumentParser, verb: str) -> None:
    if verb == "history":
        parser.add_argument(
            "folders", type=Path, nargs="+", metavar="DIR", help="a run's folder, or one that holds runs"
        )
        parser.add_argument("--cells", default="*", metavar="PATTERN", help="only these cells")
        parser.add_argument("--json", action="store_true", help="print every point as JSON")
    elif verb == "cache":
        parser.add_argument("action", nargs="?", choices=("list", "prune"), default="list")
        parser.add_argument("--older-than", type=_days, metavar="DAYS", help="unused for this long (30)")
        parser.add_argument("--dry-run", action="store_true", help="say what prune would remove")
    elif verb == "compare":
        parser.add_argument("words", nargs="+", metavar="A B", help="the baseline, the candidate, and any KEY=VALUE")
    elif VERBS[verb].takes_a_folder:
        parser.add_argument("folder", type=Path, help="the run's folder")
    else:
        where = "a folder of your own sweep/, model/, stack/ and site/ files"
        parser.add_argument("--config-dir", "-cd", type=Path, action="append", default=[], metavar="DIR", help=where)
    if verb == "bundle":
        parser.add_argument("folder", type=Path, metavar="DIR", help="the folder to write")
        parser.add_argument("--python-version", metavar="3.N", help="that machine's Python (this one's)")
        parser.add_argument("--platform", metavar="TAG", help="such as manylinux_2_28_x86_64 (this machine's)")
        listing = "the output of `python3 -m pip list --format=freeze` there; what it lists is left out"
        parser.add_argument("--installed", type=Path, metavar="FILE", help=listing)
        further = "a further package for the runner's own environment"
        parser.add_argument("--with", dest="extras", action="append", default=[], metavar="PACKAGE", help=further)
    if verb == "logs":
        parser.add_argument("tasks", nargs="*", metavar="CELL", help="a cell's id, or a pattern with *")
        parser.add_argument("--follow", "-f", action="store_true", help="go on printing until the run's jobs end")
    elif verb not in ("status", "cancel", "history", "compare", "cache"):
        parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="see docs/reference.md")
    if verb == "run":
        parser.add_argument("--detach", action="store_true", help="submit and return; `status` tells how it goes")
    if verb in ("bisect", "minimize"):
        parser.add_argument("--cell", default="*", help="the cell to investigate, in place of the cheapest; takes *")
        parser.add_argument("--signal", help="the finding to investigate, in place of the first")
        parser.add_argument("--repeats", type=_count, metavar="N", help="clean runs that clear a point (1; 5 if flaky)")
    if verb == "bisect":
        parser.add_argument("--repo", metavar="URL_OR_DIR", help="go on to the commits between the two releases")
    if verb in ("bisect", "upgrade"):
        parser.add_argument("--pre", action="store_true", help="try pre-releases too")
        parser.add_argument("--jobs", type=_count, metavar="N", help="versions to try at once")
    if verb == "report":
        parser.add_argument("--csv", action="store_true", help="also write cells, findings, ratios and metrics as CSV")
        parser.add_argument("--draw", default="", metavar="PATTERN", help="cells that report.html must have charts for")
    if verb == "plan":
        shown = parser.add_mutually_exclusive_group()
        shown.add_argument("--json", action="store_true", help="print the cells and skips as JSON")
        shown.add_argument("--scripts", action="store_true", help="print what would be submitted")
