"""Many trials. The seed decides each one's sweep, fault and moment; the machine's pace, what is there to hit."""

from __future__ import annotations

import itertools
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.chaos import sweeps
from benchmarks.chaos.faults import FAULTS
from runner.config.record import digest

_ROOT = Path(__file__).parents[2]


class Campaign:
    """Each result is kept in `out`, so a campaign that was interrupted resumes, until the code changes."""

    def __init__(self, out: Path, seed: int) -> None:
        sources = sorted(path for part in ("runner", "benchmarks/chaos") for path in (_ROOT / part).rglob("*.py"))
        self._out, self._seed = out.absolute() / digest([path.read_text() for path in sources]), seed
        self._out.mkdir(parents=True, exist_ok=True)

    def usual(self, sweep: str) -> Any:
        """The second of two runs, since the first fills the cache."""
        kept = self._out / f"{sweep}.json"
        if not kept.exists():
            first, second = (self._apart(f"{sweep} {number}", sweep=sweep) for number in (1, 2))
            assert first["verdict"] == second["verdict"] and second["status"] in (0, 1), (first, second)
            kept.write_text(json.dumps(second))
        return json.loads(kept.read_text())

    def trial(self, number: int, sweep: str | None = None) -> dict[str, Any]:
        """The faults take turns. A moment that comes after the command's end is drawn again."""
        kept, fault = self._out / f"trial-{self._seed}-{number}.json", list(FAULTS)[number % len(FAULTS)]
        draw = random.Random(f"{self._seed} {number}")
        sweep = sweep or draw.choices(list(sweeps.SHARES), list(sweeps.SHARES.values()))[0]
        for again in itertools.takewhile(lambda _: not kept.exists(), range(10)):
            asked = {"sweep": sweep, "fault": fault, "seed": f"{self._seed} {number} {again}"}
            if result := self._apart(kept.stem, **asked, usual=self.usual(sweep)):
                kept.write_text(json.dumps(asked | result))
        return dict(json.loads(kept.read_text()))

    def _apart(self, name: str, **asked: object) -> Any:
        """Only a trial with problems keeps its folder."""
        home = self._out / name
        shutil.rmtree(home, ignore_errors=True)
        command = [sys.executable, "-m", "benchmarks.chaos.trial", json.dumps({"home": str(home), **asked})]
        done = subprocess.run(["unshare", "--map-root-user", "--mount", *command], capture_output=True, text=True)
        if done.returncode and "fault" not in asked:
            raise RuntimeError(f"{done.stderr}\nThe logs are in {home}")
        result = {"first": None, "problems": [done.stderr]} if done.returncode else json.loads(done.stdout)
        if not (result and result.get("problems")):
            shutil.rmtree(home)
        return result
