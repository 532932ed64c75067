"""The JSON that the controller sends to the worker, and the result that comes back."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from .files import write_atomically
from .layout import RESULT_FILE
from .placement import Device, Placement
from .version import FORMAT

PACKAGE = "runner_worker"  # the name under which a stack imports the copy of worker/, logs/ and protocol/
WORKER_MODULE = f"{PACKAGE}.worker"
RESUMED = "resumed_"  # begins the name of each measure taken again after a resume
LOG_ENDING = "The rank's log ends:"  # begins the traceback of an abort. A blank line parts that from the stack
NO_RACE_PROVOKED = "No race between streams was provoked"  # begins the note of a twin that could delay nothing
CONFIG_REFUSED = "DeepSpeed refuses"  # begins the reason for a cell whose config it does not accept
HAS_NO_KEY = "has no key"  # as in "this LoraConfig has no key use_dora", the reason why a cell is unsupported
TaskKind = Literal["survey", "doctor", "ops", "weights", "batches", "training", "command"]
Status = Literal[
    "ok",
    "crash",  # the libraries under test raised, or died of a fault
    "hang",
    "unsupported",  # the stack says that it cannot do this here
    "unusable",  # the stack or an input is not what was asked for; the user has to act
    "worker_fault",
    "lost",  # ended from outside, so it says nothing about the stack
]


@dataclass(frozen=True)
class Task:
    """One attempt at a task, as the worker gets it. Each of its phases runs in a fresh set of ranks."""

    kind: TaskKind
    spec: dict[str, Any]
    folder: str
    token: str  # repeated in the records and the result, which ties them to this attempt
    ranks_per_node: list[int]  # in each phase
    start_limit_s: float
    step_limit_s: float
    needs: list[str] = field(default_factory=list)  # inputs; without them it is not begun
    after: str = ""  # the folder of a task that must end first, where job steps run together
    interleaving: dict[str, Any] | None = None  # the fields of `Interleaving`. `after` then need only have loaded

    @property
    def runs_user_code(self) -> bool:
        """Whether its ranks only start the user's programs, which take the device and print what is judged."""
        return self.kind == "command"


@dataclass(frozen=True)
class JobStep:
    """One start of the worker on each node, in one stack. Paths are relative to the run folder."""

    tasks: list[Task]
    nodes: int
    device: Device
    isolation: Literal["fork", "spawn"]
    versions: dict[str, str]  # what the stack must turn out to hold
    format: int = FORMAT
    together: list[str] = field(default_factory=list)  # the files of job steps that are up at once, and alternate
    late_s: float = 0.0  # how long a file that another machine wrote may take to appear
    shares_gpus: bool = False

    @property
    def placement(self) -> Placement:
        """Where its ranks compute."""
        return Placement(self.device, self.shares_gpus)

    @classmethod
    def read(cls, path: Path) -> JobStep:
        """Reads a `turn-N.json`. Raises OSError or ValueError if it is missing or damaged."""
        fields = json.loads(path.read_bytes())
        return cls(**{**fields, "tasks": [Task(**task) for task in fields["tasks"]]})


@dataclass(frozen=True)
class Result:
    """How an attempt ended. It is written last, so its presence says that the attempt is over."""

    token: str
    status: Status
    summary: str = ""
    rank: int | None = None
    traceback: str = ""  # of the first failing rank; for a hang, every rank's stack
    seconds: float = 0.0
    format: int = FORMAT

    def write(self, folder: Path) -> None:
        """Writes it into the attempt's folder."""
        write_atomically(folder / RESULT_FILE, json.dumps(asdict(self), indent=1))
