"""The layout of a run folder, and every write that the controller makes to it."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from runner import locks
from runner.errors import UsageError
from runner.plan.axes import model_slug
from runner.plan.cells import Cell
from runner.protocol.files import PARTIAL, has_entry, write_atomically
from runner.protocol.input_facts import FACTS_FILE
from runner.protocol.version import FORMAT
from runner.store import formats
from runner.store.manifest import Manifest

ATTEMPT_SPEC_FILE = "task.json"
CLUSTER_FILE = "cluster.json"
_MANIFEST = "run.json"
_LOCK = ".lock"
_REPORT_LOCK = ".report.lock"
_STOP = ".stop"
_LOCK_WAIT_S = 2.0  # another command may be holding it just to see whether it is free


@dataclass(frozen=True)
class AttemptSpec:
    """`task.json`: what the controller writes into an attempt's folder before launching it."""

    token: str  # random. The result and every rank's records must repeat it
    ranks: list[int]  # in each phase
    cold: bool  # in spawned processes
    note: str
    spec: dict[str, Any]
    job: str = ""  # its folder
    format: int = FORMAT
    reused_from: str = ""
    confirms: bool = False  # it repeats an attempt that went wrong
    interleaved: bool = False  # it is a timed run that takes its steps in turn with other stacks'
    seal: str = ""  # names its run, stack and task, so that a copy from elsewhere does not count

    @classmethod
    def read(cls, folder: Path) -> AttemptSpec:
        """Reads it from an attempt's folder. Raises OSError, ValueError or TypeError if it is missing or damaged."""
        return cls(**formats.load(folder / ATTEMPT_SPEC_FILE))


class AttemptId(NamedTuple):
    """Which attempt a folder `attempts/STACK/TASK/NUMBER` holds."""

    stack: str
    task: str
    number: int

    @classmethod
    def of(cls, folder: Path) -> AttemptId:
        """Reads it from the folder's path."""
        stack, task, number = folder.parts[-3:]
        return cls(stack, task, int(number))

    @property
    def stack_and_task(self) -> tuple[str, str]:
        """The key of its task in `Evidence.attempts`."""
        return self.stack, self.task


def weights_folder(model: str, task: str = "auto") -> str:
    """Where a model's checkpoint is, within the run folder."""
    return f"inputs/weights.{_input_name(model, task)}"


def batches_folder(cell: Cell) -> str:
    """Where a cell's token rows are, within the run folder."""
    return f"inputs/batches.{_input_name(cell.model, cell.task)}.{cell.layout}"


def input_task(folder: str) -> str:
    """The name of the task that fills a folder of weights or batches."""
    return folder.removeprefix("inputs/")


def _input_name(model: str, task: str) -> str:
    return model_slug(model) if task == "auto" else f"{model_slug(model)}.{task}"


class RunFolder:
    """The folder of one run. It need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self._seal: str | None = None

    def holds_a_run(self) -> bool:
        """Whether a run has begun in it."""
        return (self.path / _MANIFEST).is_file()

    def manifest(self) -> Manifest:
        """Reads `run.json`. Raises `UsageError` if it is missing or damaged."""
        path = self.path / _MANIFEST
        if not self.holds_a_run():
            raise UsageError(f"{self.path} holds no run, since it has no {_MANIFEST}. Name the folder given as out=.")
        try:
            return Manifest.model_validate(formats.load(path))
        except (OSError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise UsageError(f"{path} cannot be read ({cause}). Restore it, or use another out=.") from None

    def seal(self, stack: str, task: str) -> str:
        """What an attempt's `task.json` must say to count for that stack and task. Empty for a run that has no seal."""
        if self._seal is None and self.holds_a_run():
            self._seal = self.manifest().seal
        return f"{self._seal}/{stack}/{task}" if self._seal else ""

    def check_free(self) -> None:
        """Raises `UsageError` if a new run could not be written here, or would mix with other files."""
        try:
            nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
            if not nearest.is_dir():
                raise UsageError(f"out={self.path} cannot be made, since {nearest} is a file. Choose another folder.")
            if nearest == self.path and not all(map(_is_temporary, nearest.iterdir())):
                raise UsageError(f"out={self.path} holds files that are not a run. Choose a new or empty folder.")
            tempfile.TemporaryFile(dir=nearest, prefix=".", suffix=PARTIAL).close()
        except OSError as error:
            raise UsageError(f"out={self.path} cannot be written ({error.strerror}). Choose another folder.") from None

    @contextlib.contextmanager
    def owned(self, wait: bool = True) -> Iterator[None]:
        """Holds the lock that only one controller can have. Raises `UsageError` if another has it."""
        with contextlib.ExitStack() as holding:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                holding.enter_context(locks.held(self.path / _LOCK, _LOCK_WAIT_S * wait))
            except locks.BusyError:
                raise UsageError(
                    f"Another command is running in {self.path}. Wait for it, or use another out=. One that was "
                    f"killed on another machine gives way after {locks.STALE_S:.0f} s."
                ) from None
            except OSError as error:
                raise UsageError(f"out={self.path} cannot be written ({error.strerror}). Choose another.") from None
            yield

    def is_owned(self) -> bool:
        """Whether a controller holds the lock."""
        return locks.is_held(self.path / _LOCK)

    def reporting(self) -> contextlib.AbstractContextManager[None]:
        """A lock to hold from reading the evidence to writing the verdict, so that an older never replaces a newer."""
        return locks.held(self.path / _REPORT_LOCK)

    def ask_to_stop(self) -> None:
        """Tells the controller, which may be on another machine, that its jobs are not to be submitted again."""
        (self.path / _STOP).touch()

    def forget_stop(self) -> None:
        """Withdraws an old request to stop. Call it before taking the lock, so that a `cancel` in between holds."""
        if not self.is_owned():
            with contextlib.suppress(OSError):
                (self.path / _STOP).unlink()

    def is_asked_to_stop(self) -> bool:
        """Whether `cancel` has been run."""
        return has_entry(self.path, _STOP)

    def begin(self, manifest: Manifest) -> None:
        """Writes the manifest, which makes the folder a run."""
        self.write(_MANIFEST, manifest.model_dump_json(indent=1))
        self._seal = manifest.seal
        self.write_locks(manifest)

    def write_locks(self, manifest: Manifest) -> None:
        """Writes each stack's packages as a requirements file, for people to read."""
        for stack in manifest.stacks:
            kept = "".join(f"# kept: {name}=={version}\n" for name, version in sorted(stack.lock.inherited.items()))
            header = f"# format {FORMAT}; {stack.name}, on Python {stack.lock.python_version}\n"
            header += f"# over the image {stack.lock.image}\n" if stack.lock.image else ""
            self.write(f"stacks/{stack.name}.lock", header + stack.lock.requirements() + kept)

    def write(self, name: str | Path, text: str) -> None:
        """Writes a text file atomically, and makes the folders above it."""
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text)

    def new_attempt(self, stack: str, task: str, attempt_spec: AttemptSpec) -> Path:
        """Makes the folder of a task's next attempt, and returns its path within the run."""
        folder = self._next_numbered(Path("attempts", stack, task))
        self.write(
            folder / ATTEMPT_SPEC_FILE, json.dumps(asdict(replace(attempt_spec, seal=self.seal(stack, task))), indent=1)
        )
        return folder

    def new_job(self) -> Path:
        """Makes the folder of the next job, and returns its path within the run."""
        return self._next_numbered(Path("jobs"))

    def job_folders(self) -> list[Path]:
        """The jobs' folders, in the order in which they were made."""
        return sorted(
            (folder for folder in self.path.glob("jobs/*") if folder.name.isdigit()),
            key=lambda folder: int(folder.name),
        )

    def attempt_folders(self) -> list[Path]:
        """Those of every attempt, by task and then in order."""
        found = [
            path.parent for path in self.path.glob(f"attempts/*/*/*/{ATTEMPT_SPEC_FILE}") if path.parent.name.isdigit()
        ]
        return sorted(found, key=lambda folder: (folder.parent, int(folder.name)))

    def input_facts(self) -> dict[str, dict[str, Any]]:
        """The facts of each finished input, by its folder's path within the run."""
        found = {}
        for path in self.path.glob(f"inputs/*/{FACTS_FILE}"):
            with contextlib.suppress(OSError, ValueError):
                found[path.parent.relative_to(self.path).as_posix()] = formats.load(path)
        return found

    def remove_partial_files(self) -> None:
        """Removes the temporary files of writers that were killed. No job may be running."""
        with self.reporting():
            for path in list(self.path.rglob(f".*{PARTIAL}")):
                path.unlink(missing_ok=True)

    def _next_numbered(self, parent: Path) -> Path:
        taken = [int(entry.name) for entry in (self.path / parent).glob("*") if entry.name.isdigit()]
        folder = parent / str(max(taken, default=0) + 1)
        (self.path / folder).mkdir(parents=True)
        return folder


def _is_temporary(path: Path) -> bool:
    return path.name.startswith(".") and path.name.endswith((_LOCK, PARTIAL))
