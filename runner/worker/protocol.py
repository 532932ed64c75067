"""What crosses between the controller and the worker, as JSON. Both sides import this module."""

from __future__ import annotations

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

FORMAT = 1
PACKAGE = "runner_worker"
RESULT_FILE = "result.json"
STARTED_FILE = "started"  # claims an attempt, so that a job that is started again never repeats it
RESUMED = "resumed_"  # begins the name of each measure taken again after a resume
PHASED_STEPS = 3  # end a timed run. Telling their parts apart costs synchronisation, so they are not among the timed
FACTS_FILE = "facts.json"  # written last into a folder of weights or batches, so its presence says that it is whole
PARTIAL = ".partial"  # ends the name of a file that is still being written
LOG_ENDING = "The rank's log ends:"  # begins the traceback of an abort. A blank line parts that from the stack
CONFIG_REFUSED = "DeepSpeed refuses"  # begins the reason for a cell whose config it does not accept
SHARED_GPUS = "QUALIFY_SHARED_GPUS"  # a variable that a launcher sets where a job has more ranks than GPUs

Kind = Literal["survey", "doctor", "ops", "weights", "batches", "training", "command"]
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
    """Work for a fresh set of ranks, or for one set after another where a scenario has phases."""

    kind: Kind
    spec: dict[str, Any]
    folder: str
    token: str  # repeated in the records and the result, which ties them to this attempt
    ranks_per_node: list[int]  # in each phase
    start_limit_s: float
    step_limit_s: float
    needs: list[str] = field(default_factory=list)  # inputs; without them it is not begun
    after: str = ""  # the folder of a task that must end first, where turns run together


@dataclass(frozen=True)
class Turn:
    """One start of the worker on each node. Paths are relative to the worker's working directory."""

    tasks: list[Task]
    nodes: int
    device: Literal["cpu", "cuda"]
    isolation: Literal["fork", "spawn"]
    versions: dict[str, str]  # what the stack must turn out to hold
    format: int = FORMAT
    together: list[str] = field(default_factory=list)  # the files of turns that are up at once, and alternate
    late_s: float = 0.0  # how long a file that another machine wrote may take to appear

    @classmethod
    def read(cls, path: Path) -> Turn:
        fields = json.loads(path.read_bytes())
        return cls(**{**fields, "tasks": [Task(**task) for task in fields["tasks"]]})


@dataclass(frozen=True)
class Weights:
    """Asks for a checkpoint in `folder`: the one in `source`, or else one trained from a seed."""

    folder: str
    config: dict[str, Any]
    seed: int
    steps: int
    source: str | None = None
    for_a_command: bool = False  # which may train it for any task


@dataclass(frozen=True)
class Batches:
    """Asks for the token rows that every cell of a model trains and evaluates on."""

    folder: str
    weights: str
    seed: int
    seq_len: int
    train_rows: int
    eval_rows: int
    layout: str = "even"
    documents: str | None = None  # a JSON file of the user's [prompt, text] pairs, in place of the built-in text


@dataclass(frozen=True)
class Training:
    """A cell, a reference or one of its repeats."""

    weights: str
    batches: str
    driver: str
    scenario: str
    precision: str
    attention: str
    steps: int
    global_batch: int
    micro_batch: int
    seed: int
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    max_grad_norm: float
    warmup_steps: int
    ds_config: dict[str, Any] | None = None
    parallel: str = "zero"
    adapter: str = "none"
    optimizer: str = "adamw"
    schedule: str = "warmup"
    checkpointing: str = "none"
    resume_from: str = "step"
    autocast: bool = False  # half precision by torch.autocast over fp32 weights, not by half-precision weights
    unbuilt_op: str = ""  # why an op that this needs could not be compiled
    probes: bool = True
    row_order: int = 0  # above 0, seeds a shuffle of the rows within each global batch
    wider: bool = False  # the reference's repeat in higher precision
    skipped_steps: list[int] = field(default_factory=list)  # fp16 overflows for the reference to replay
    timed_steps: int = 0  # above 0, the run is for the clock: no probes, and no deterministic mode
    message_bytes: list[int] = field(default_factory=list)  # for the network scenario
    # Of the user's config: its `optimizer` in torch's terms, its `scheduler`, and `default_clipping` if it has none.
    follows: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Command:
    """One run of the user's own job."""

    run: str
    per: str
    prepare: str | None
    metrics: str | None
    pattern: str | None
    folder: str  # its working directory
    config: str | None  # the template of its config file
    ds_config: dict[str, Any]
    values: dict[str, str]  # of the placeholders that the plan knows
    precision: str
    weights: str | None = None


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
        write_atomically(folder / RESULT_FILE, json.dumps(asdict(self), indent=1))


def started_file(turn_file: Path) -> Path:
    """Made once the worker is up on every node, which tells a site's trouble from a stack's."""
    return turn_file.with_suffix(f".{STARTED_FILE}")


def phase_folder(folder: Path, phase: int) -> Path:
    return folder if phase == 1 else folder / f"phase-{phase}"


def scratch_folder(folder: Path) -> Path:
    """For checkpoints and the like, which the phases share. It is removed when the attempt ends."""
    return folder / "scratch"


def records_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.jsonl"


def write_facts(folder: Path, **facts: Any) -> None:
    sizes = {path.name: path.stat().st_size for path in input_files(folder) if not path.is_symlink()}
    write_atomically(folder / FACTS_FILE, json.dumps({"format": FORMAT, **facts, "sizes": sizes}, indent=1))


def input_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name != FACTS_FILE and not path.name.startswith("."))


def is_whole(folder: Path) -> bool:
    """Whether an input was finished, and has not been cut short since."""
    try:
        sizes = holds(folder, FACTS_FILE) and read_facts(folder).get("sizes", {})
        return sizes is not False and all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError, AttributeError):
        return False


def holds(folder: Path, name: str) -> bool:
    """Lists the folder, since NFS goes on denying a name that it was asked for before another machine made it."""
    try:
        return any(entry.name == name for entry in folder.iterdir())
    except FileNotFoundError:
        return False


def read_facts(folder: Path) -> dict[str, Any]:
    facts: dict[str, Any] = json.loads((folder / FACTS_FILE).read_bytes())
    return facts


def read_tail(log: Path, size: int) -> str:
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - size))
        return file.read().decode(errors="replace")


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path` whole. Its name is random, since hosts share pids."""
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
