"""The sweeps that are disturbed, and what each gives when it is not."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_SMALL = ("device=cpu", "steps=4", "timeouts.step=12")
_SOUND = (*_SMALL, "baseline.deepspeed=0.18.3")
_TWO_CELLS = "only=[{zero_stage:2},{zero_stage:3,scenario:resume}]"
# As torchrun does, it starts a program in a session of its own. As DeepSpeed does, it leaves a buffer behind.
_SCRIPT = (
    "setsid sleep 600 & touch /dev/shm/deepspeed_allreduce_buffer_$(id -u)_host_${MASTER_PORT}_0; "
    """for step in 1 2 3 4; do echo "{'step': $step, 'loss': 0.$((9 - step))000}"; sleep .1; done"""
)

SWEEPS = {
    "sound": (*_SOUND, _TWO_CELLS),
    "sound, uncached": (*_SOUND, _TWO_CELLS, "cache=false"),
    "sound, on two nodes": (*_SOUND, "matrix.zero_stage=2,3", "matrix.nodes=2", "procs_per_node=1"),
    "faulty": (*_SMALL, "baseline.deepspeed=0.18.2", "matrix.hpz=1,2", "confirm=false"),
    "downgrade": (*_SOUND, "candidate.deepspeed=0.18.2", "matrix.hpz=2"),
    "command": (*_SOUND, "candidate.env.OTHER=1", f"command={_SCRIPT}", "command.per=node", "command.repeats=1"),
}
SHARES = dict(zip(SWEEPS, (6, 2, 2, 5, 1, 4), strict=True))


@dataclass(frozen=True)
class Undisturbed:
    status: int
    verdict: list[Any]
    finished: dict[str, int]  # by stack and task, how many attempts ran to their end
    begun: int
    seconds: float


def verdict_of(out: Path) -> list[Any]:
    """All that must not depend on a disturbance, down to the last bit of the losses."""
    stored = json.loads((out / "verdict.json").read_bytes())
    return [
        stored["qualified"],
        *(
            [cell["id"], cell["outcome"], cell["confirmed"], [side["last_loss"] for side in cell["stacks"].values()]]
            + [[one["stack"], one["signal"], one["step"]] for one in cell["findings"]]
            for cell in stored["cells"]
        ),
    ]


def finished_attempts(out: Path) -> list[Path]:
    """Of cells and references. Read here, and not by the product, whose reading is under test."""
    found = []
    for path in out.glob("attempts/*/*/*/result.json"):
        setup = path.parts[-3].startswith(("survey", "weights.", "batches."))
        if not setup and b'"status": "ok"' in path.read_bytes():
            found.append(path.parent)
    return found


def by_task(attempts: list[Path]) -> dict[str, int]:
    return dict(Counter("/".join(folder.parts[-3:-1]) for folder in attempts))
