"""The interface of a workload."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import asdict
from pathlib import Path

from runner.judge.references import ReferenceKey
from runner.plan.cells import Cell, Plan
from runner.protocol.task_specs import WeightsSpec
from runner.scheduler.task_requests import TaskRequest
from runner.store.attempt import Evidence
from runner.store.folder import RunFolder, weights_folder


class Workload(ABC):
    """Turns the cells of one plan into tasks, and says what those need around them."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @abstractmethod
    def inputs(self, stack: str, model: str, source: str | None) -> list[TaskRequest]:
        """The tasks that make what a model's cells read, in order. `source` is a pretrained model's folder."""

    @abstractmethod
    def cell(self, stack: str, cell: Cell, evidence: Evidence) -> TaskRequest:
        """The task that runs a cell."""

    @abstractmethod
    def reference(self, stack: str, key: ReferenceKey, repeat: int, note: str) -> TaskRequest:
        """The task of a reference if `repeat` is 0, or else of that repeat of it. The report shows the `note`."""

    @abstractmethod
    def timed(self, stack: str, cell: Cell, number: int) -> TaskRequest:
        """The task that times a cell's steps, as its part of the pair with that number."""

    @abstractmethod
    def unfollowed(self, cell: Cell) -> str | None:
        """What keeps plain PyTorch from being this cell's reference, if anything does."""

    @abstractmethod
    def gains_from_forking(self) -> bool:
        """Whether its ranks use the imports of their parent."""

    def variables(self) -> dict[str, str]:
        """Environment variables that replace an image's or the shell's. Those of the site and the stack win."""
        return {}

    @abstractmethod
    def check_model(self, name: str, folder: Path) -> None:
        """Raises `UsageError` for a pretrained model that it cannot train."""

    @abstractmethod
    def stage_files(self, run: RunFolder) -> None:
        """Copies into the run folder the user's files that its tasks read."""

    @abstractmethod
    def host_folders(self) -> list[str]:
        """The folders outside the run that its tasks need, and that a container must therefore mount."""

    @abstractmethod
    def source_digests(self) -> dict[str, str]:
        """By path, a digest of each file that its tasks read where it lies. A run is not resumed after an edit."""

    def _weights(self, stack: str, model: str, source: str | None, for_a_command: bool) -> TaskRequest:
        settings = self.plan.models[model]
        folder = weights_folder(model)
        spec = WeightsSpec(folder, settings.config, self.plan.seed, settings.pretrain_steps, source, for_a_command)
        return TaskRequest(stack, folder.removeprefix("inputs/"), "weights", asdict(spec))
