"""Runs the product as a user does, on real stacks. They are built once, into the user's own cache."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
INJECTOR = ROOT / "benchmarks" / "injected-faults"
RUNNER = (sys.executable, "-m", "runner")
CONTROLLERS = []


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


def on_the_cpu():
    return os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def verb(*arguments):
    done = subprocess.run([*RUNNER, *map(str, arguments)], capture_output=True, text=True, env=on_the_cpu())
    return done.returncode, done.stdout + done.stderr


def started(out, *arguments):
    """A run that is still going. What it prints goes to a file beside `out`."""
    with out.with_name("printed.txt").open("a") as log:
        command = [*RUNNER, *map(str, arguments), f"out={out}"]
        CONTROLLERS.append(subprocess.Popen(command, env=on_the_cpu(), stdout=log, stderr=log))
    return CONTROLLERS[-1]


def end_controllers():
    """Those of a test that failed would go on submitting jobs under the next tests."""
    while CONTROLLERS:
        controller = CONTROLLERS.pop()
        controller.kill()
        controller.wait()


def eventually(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def processes_in(folder):
    def is_there(link):
        with contextlib.suppress(OSError):
            return link.readlink() == folder

    return [link.parent.name for link in Path("/proc").glob("[0-9]*/cwd") if is_there(link)]


def listening(pids):
    """The address of each TCP socket on which these processes listen."""
    held = set()
    for link in (link for pid in pids for link in Path(f"/proc/{pid}/fd").glob("*")):
        with contextlib.suppress(OSError):
            held.add(str(link.readlink()))
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()]
    addresses = [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held]
    return [socket.inet_ntoa(bytes.fromhex(one)[::-1]) if len(one) == 8 else one for one in addresses]


def qualify(out, *arguments, program=RUNNER, cwd=None):
    done = subprocess.run(
        [*program, *map(str, arguments), f"out={out}"], capture_output=True, text=True, env=on_the_cpu(), cwd=cwd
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
