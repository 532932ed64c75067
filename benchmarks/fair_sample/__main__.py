"""Says of each fix whether a sweep runs the lines that it wrote, and whether the sweep catches the fault from the pins.

The whole sweep runs once, on the default stack. The cells that come nearest to a fix then run on its two releases.
"""

from __future__ import annotations

import argparse
import json
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import yaml

from benchmarks.harness import print_table, run
from runner.judge.verdict import BLOCKING
from runner.protocol.source_lines import line_digest

_HERE = Path(__file__).parent
_CELLS_FOR_A_FIX = 6
_Line = tuple[str, str, str]  # a file, the last part of a function's name, and the digest of a line


@dataclass(frozen=True)
class Fix:
    package: str
    commit: str
    bad: str
    good: str | None  # None where no release had it yet when it was drawn
    beside: dict[str, str]
    trigger: str
    lines: dict[str, str]

    @property
    def fixed_lines(self) -> set[_Line]:
        found = set()
        for place, digests in self.lines.items():
            file, _, function = place.partition(":")
            found |= {(file, function.rpartition(".")[2], digest) for digest in digests.split()}
        return found

    def in_its_functions(self, ran: set[_Line]) -> set[_Line]:
        functions = {line[:2] for line in self.fixed_lines}
        return {line for line in ran if line[:2] in functions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=["+sweep=release"])
    parser.add_argument("--half", choices=("set_aside", "read"), default="set_aside")
    parser.add_argument("--lines-only", action="store_true", help="run nothing on the fixes' own releases")
    parser.add_argument("--out", type=Path, default=Path("results/fair-sample"))
    options = parser.parse_args()

    halves = yaml.safe_load((_HERE / "fixes.yaml").read_text(encoding="utf-8"))
    watching = _watching([Fix(**fields) for half in halves.values() for fields in half])
    run(options.out / "default", *options.overrides, *watching, "confirm=false", "diagnose=false")
    by_cell = _lines_by_cell(options.out / "default")
    rows = []
    for fix in (Fix(**fields) for fields in halves[options.half]):
        ran = set[_Line]().union(*by_cell.values())
        nearest = _nearest_cells(fix, by_cell)
        caught = "no" if not nearest else "not tried"
        if nearest and not options.lines_only:
            out = options.out / fix.commit
            caught = _from_the_pins(out, fix, [*options.overrides, *watching], nearest)
            ran = ran.union(*_lines_by_cell(out).values())
        rows.append([f"{fix.package} {fix.commit}", len(fix.fixed_lines & ran), len(fix.fixed_lines), caught])
    print_table(["Fix", "Lines run", "Lines", "Caught"], rows)
    print(f"\nOf {len(rows)} fixes, it runs lines of {sum(bool(row[1]) for row in rows)}", end="")
    print(f", and every line of {sum(row[1] == row[2] for row in rows)}.")
    if not options.lines_only:
        print(f"It blocks the release before the fix for {sum(str(row[3]).startswith('blocks') for row in rows)}.")
        print("Read each finding: two releases differ by more than one fix.")


def _watching(fixes: list[Fix]) -> list[str]:
    files = defaultdict(set)
    for fix in fixes:
        for file, function, _ in fix.fixed_lines:
            files[function].add(file)
    watched = json.dumps({function: sorted(files[function]) for function in sorted(files)}, separators=(",", ":"))
    return [f"baseline.env.PYTHONPATH={_HERE / 'line_recorder'}", f"baseline.env.WATCHED_FUNCTIONS={watched}"]


def _lines_by_cell(out: Path) -> dict[str, set[_Line]]:
    """Of the baseline, which has the fixes. The references do not count."""
    by_cell = defaultdict(set)
    for log in out.glob("attempts/baseline/tiny*/*/**/rank-*.log"):
        cell = log.relative_to(out).parts[2]
        for printed in re.findall(r"(?m)^LINE RAN (.*)$", log.read_text(errors="replace")):
            file, function, text = json.loads(printed)
            by_cell[cell].add((file, function, line_digest(text.encode())))
    return by_cell


def _nearest_cells(fix: Fix, by_cell: dict[str, set[_Line]]) -> list[str]:
    """Cells that call the fix's functions. Each adds the most of its lines, and then of their other lines."""
    left = {cell: near for cell, ran in sorted(by_cell.items()) if (near := fix.in_its_functions(ran))}
    chosen: list[str] = []
    covered: set[_Line] = set()
    while left and len(chosen) < _CELLS_FOR_A_FIX:
        gains = {
            cell: (len((near - covered) & fix.fixed_lines), len(near - covered), len(near & fix.fixed_lines))
            for cell, near in left.items()
        }
        chosen.append(max(gains, key=gains.__getitem__))
        covered |= left.pop(chosen[-1])
    return chosen


def _from_the_pins(out: Path, fix: Fix, overrides: list[str], cells: list[str]) -> str:
    pins = [f"baseline.{package}={version}" for package, version in fix.beside.items()]
    pins += [f"baseline.{fix.package}={fix.good or 'latest'}", f"candidate.{fix.package}={fix.bad}"]
    try:
        verdict = run(out, *overrides, *pins, f"cells={','.join(cells)}", "confirm=false", "diagnose=false")
    except SystemExit:
        return "its releases do not install"
    blocking = [cell.lead.summary for cell in verdict.cells if cell.outcome in BLOCKING and cell.lead]
    return f"blocks: {blocking[0][:120]}" if blocking else "no"


if __name__ == "__main__":
    main()
