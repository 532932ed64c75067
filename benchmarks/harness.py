"""Runs a sweep from the command line, and reads back what it stored."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.errors import BAD_USAGE
from runner.judge.verdict import Verdict

INJECTOR = Path(__file__).parent / "injected-faults"
PEERS = Path(__file__).parent / "peers"
# Goes before torchrun, whose store listens on every interface.
OFF_THE_NETWORK = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


def run(out: Path, *arguments: str, cwd: Path | None = None) -> Verdict:
    """A finished run in `out` is only judged again, so a benchmark that was interrupted resumes."""
    command = [sys.executable, "-m", "runner", f"out={out.absolute()}", *arguments]
    done = subprocess.run(command, stdout=subprocess.DEVNULL, cwd=cwd)
    if done.returncode == BAD_USAGE:
        raise SystemExit(BAD_USAGE)
    return Verdict.model_validate_json((out / "verdict.json").read_bytes())


def run_sweep(out: Path, sweep: dict[str, Any], *arguments: str) -> Verdict:
    with tempfile.TemporaryDirectory() as configs:
        Path(configs, "sweep").mkdir()
        Path(configs, "sweep", "benchmark.yaml").write_text(json.dumps(sweep))
        return run(out, "--config-dir", configs, "+sweep=benchmark", *arguments)


def step_times(printed: str) -> list[float]:
    """From the output of peers/train.py."""
    return list(json.loads(next(line for line in printed.splitlines() if line.startswith('{"loss"')))["times"])


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
