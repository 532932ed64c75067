"""What planning, collecting and judging cost for a large run.

One real cell of 1,000 steps is trained. Its records then stand for those of every cell, on two stacks.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.harness import run
from runner.plan import request
from runner.store.folder import RunFolder

_SETTINGS = ("steps=1000", "seq_len=8", "device=cpu", "recipe.lr=1e-5")
# Axes that change no result, so that one reference serves all.
MANY_AXES = ("matrix.zero_stage=1,2,3", "matrix.offload=none,optimizer", "matrix.grad_accum=1,2,4,8")
MANY_AXES += (
    "matrix.driver=engine,engine_autograd,engine_manual,trainer,accelerate",
    "matrix.overlap_comm=default,true,false",
)
MANY_AXES += ("matrix.checkpointing=none,non_reentrant,reentrant",)


def measure(out: Path, sizes: Sequence[int]) -> Iterator[tuple[float, int]]:
    """For each count of cells, the seconds and the peak bytes of `plan` and then `report`."""
    run(out / "real", *_SETTINGS, "matrix.zero_stage=2")
    ids = [cell.id for cell in request.read([*_SETTINGS, *MANY_AXES]).plan.cells]
    for size in sizes:
        arguments = [*_SETTINGS, *MANY_AXES, f"cells={','.join(ids[:size])}"]
        enlarge(RunFolder(out / "real"), RunFolder(out / str(size)), arguments)
        began = time.monotonic()
        peak = max(_peak("plan", "--json", *arguments), _peak("report", str(out / str(size))))
        yield time.monotonic() - began, peak


def enlarge(real: RunFolder, large: RunFolder, arguments: Sequence[str]) -> None:
    manifest, plan = real.manifest(), request.read(arguments).plan
    shutil.copytree(real.path, large.path, copy_function=os.link, ignore=shutil.ignore_patterns("tiny-*", "run.json"))
    shutil.copytree(large.path / "attempts/baseline", large.path / "attempts/candidate", copy_function=os.link)
    candidate = manifest.baseline.model_copy(update={"name": "candidate", "label": "the same"})
    large.begin(manifest.model_copy(update={"plan": plan, "seal": "", "stacks": [manifest.baseline, candidate]}))
    trained = real.path / "attempts/baseline" / manifest.plan.cells[0].id
    for stack in ("baseline", "candidate"):
        for cell in plan.cells:
            shutil.copytree(trained, large.path / "attempts" / stack / cell.id, copy_function=os.link)


def _peak(*arguments: str) -> int:
    child = subprocess.Popen([sys.executable, "-m", "runner", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, f"{arguments[0]} did not exit 0"
    return usage.ru_maxrss * 1024
