"""The interface of a workload."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import asdict, replace

from runner.judge.references import ReferenceKey
from runner.plan.cells import Cell, Plan
from runner.protocol.task_specs import WeightsSpec
from runner.scheduler.task_requests import TaskRequest
from runner.store.attempt import Evidence
from runner.store.folder import RunFolder, input_task, weights_folder


class Workload(ABC):
    """Turns the cells of one plan into tasks, and says what those need around them."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @abstractmethod
    def inputs(self, stack: str, model: str, task: str, source: str | None) -> list[TaskRequest]:
        """The tasks that make what a model's cells read, in order. `source` is a pretrained model's folder."""

    @abstractmethod
    def cell(self, stack: str, cell: Cell, evidence: Evidence) -> TaskRequest:
        """The task that runs a cell."""

    @abstractmethod
    def reference(self, stack: str, key: ReferenceKey, repeat: int, note: str) -> TaskRequest:
        """The task of a reference if `repeat` is 0, or else of that repeat of it. The report shows the `note`."""

    @abstractmethod
    def timed(self, stack: str, cell: Cell, number: int) -> TaskRequest:
        """The task that times a cell's steps, as its part of the pair with that number, or that profiles them."""

    @abstractmethod
    def cut_short(self, traced: TaskRequest, last_step: int, with_noise: bool) -> TaskRequest:
        """A traced run that ends after that step, and is not resumed. `with_noise` makes it round differently."""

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
    def stage_files(self, run: RunFolder) -> None:
        """Copies into the run folder the user's files that its tasks read."""

    @abstractmethod
    def host_folders(self) -> list[str]:
        """The folders outside the run that its tasks need, and that a container must therefore mount."""

    @abstractmethod
    def source_digests(self) -> dict[str, str]:
        """By path, a digest of each file that its tasks read where it lies. A run is not resumed after an edit."""

    def _weights(self, stack: str, model: str, task: str, source: str | None) -> TaskRequest:
        plan = self.plan
        settings = plan.models[model]
        spec = WeightsSpec(
            folder=weights_folder(model, task),
            config=settings.config,
            seed=plan.seed,
            steps=settings.pretrain_steps,
            source=source,
            for_a_command=plan.command is not None,
            task=task,
            trust_remote_code=plan.trust_remote_code,
        )
        if settings.shrink:
            spec = replace(spec, shrink=True, ranks=self._ranks_to_divide_among, seq_len=plan.seq_len)
        return TaskRequest(stack, input_task(spec.folder), "weights", asdict(spec))

    @functools.cached_property
    def _ranks_to_divide_among(self) -> int:
        """It is the same for 1, 2 and 4 ranks, so that a cell of such a run has the same model when run alone."""
        return math.lcm(4, *(cell.ranks for cell in self.plan.cells))
