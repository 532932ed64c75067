"""Runs the product as a user does, on real stacks. They are built once, into the user's own cache."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
INJECTOR = ROOT / "benchmarks" / "injected-faults"
ON_THE_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
RUNNER = (sys.executable, "-m", "runner")


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str
    out: Path

    @property
    def cells(self):
        assert (self.out / "verdict.json").exists(), self.stderr
        return json.loads((self.out / "verdict.json").read_text())["cells"]

    @property
    def outcomes(self):
        return {cell["id"]: cell["outcome"] for cell in self.cells}

    def cell(self, fault=None, **axes):
        (found,) = [
            cell
            for cell in self.cells
            if axes.items() <= cell["axes"].items() and (fault is None or f"={fault} " in f"{cell['candidate']} ")
        ]
        return found


def qualify(out, *arguments, program=RUNNER, cwd=None):
    done = subprocess.run(
        [*program, *map(str, arguments), f"out={out}"], capture_output=True, text=True, env=ON_THE_CPU, cwd=cwd
    )
    return Finished(done.returncode, done.stdout, done.stderr, Path(cwd or "") / out)


def with_faults(folder, faults, *arguments, side="candidate"):
    """One candidate for each fault of a list."""
    (folder / "state").mkdir()
    several = faults if isinstance(faults, list) else [faults]
    named = f"{side}={{env:{{INJECTED_FAULT:{json.dumps(several)}}}}}"
    state = f"site.env.INJECTED_FAULT_STATE='{folder / 'state'}'"
    return qualify(folder / "run", named, f"{side}.injected-faults={INJECTOR}", state, *arguments)


def blocking(cell):
    return [finding for finding in cell["findings"] if finding["blocks"]]
