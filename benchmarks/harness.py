"""Runs a sweep from the command line, and reads back what it stored."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.judge.verdict import Verdict

INJECTOR = Path(__file__).parent / "injected-faults"


def qualify(out: Path, sweep: dict[str, Any], *overrides: str) -> Verdict:
    """A finished run in `out` is only judged again, so a benchmark that was broken off carries on."""
    with tempfile.TemporaryDirectory() as configs:
        Path(configs, "sweep").mkdir()
        Path(configs, "sweep", "benchmark.yaml").write_text(json.dumps(sweep))
        command = [sys.executable, "-m", "runner", "--config-dir", configs, "+sweep=benchmark", f"out={out}"]
        done = subprocess.run([*command, *overrides], stdout=subprocess.DEVNULL)
    if done.returncode == 2:
        raise SystemExit(2)
    return read_verdict(out)


def read_verdict(out: Path) -> Verdict:
    return Verdict.model_validate_json((out / "verdict.json").read_bytes())


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
