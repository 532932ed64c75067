"""The plan of a run: its cells, and what each is measured against."""

from __future__ import annotations

from typing import Any, Literal

from runner.plan.axes import Value
from runner.plan.models import Model
from runner.plan.record import Record
from runner.plan.settings import Recipe
from runner.worker.scenarios import SCENARIOS, Scenario


class Cell(Record):
    id: str
    axes: dict[str, Value]
    ranks: int
    global_batch: int
    micro_batch: int
    max_grad_norm: float
    autocast: bool  # its half precision is torch.autocast over fp32 weights
    ds_config: dict[str, Any] | None
    family: str  # cells of one family must reach the same result, so they share a reference
    cannot_run: str | None = None  # why this hardware is not enough

    @property
    def nodes(self) -> int:
        return int(self.axes["nodes"])

    @property
    def procs_per_node(self) -> int:
        return self.ranks // self.nodes

    @property
    def model(self) -> str:
        return str(self.axes["model"])

    @property
    def scenario(self) -> Scenario:
        return SCENARIOS[str(self.axes["scenario"])]

    @property
    def shuffles(self) -> bool:
        """The library draws the order of its batches, so no reference has the same."""
        return self.axes["resume_from"] == "epoch"

    @property
    def lossy(self) -> bool:
        return self.axes["quantize"] != "none"


class Skip(Record):
    id: str
    axes: dict[str, Value]
    reason: str


class Timed(Record):
    """How each cell is timed."""

    steps: int
    warm_up: int
    message_bytes: list[int]


class Plan(Record):
    cells: list[Cell]
    skipped: list[Skip]
    controls: dict[str, Cell]  # by family: what stands in for a reference that does not fit in one process
    models: dict[str, Model]
    coverage: str | None  # what the cells cover, where they are not the whole product of the axes
    device: Literal["cpu", "cuda"]
    procs_per_node: int
    steps: int
    seq_len: int
    seed: int
    data: str | None  # a digest of the user's own text
    recipe: Recipe
    reference: Literal["auto", "process", "control"]
    timed: Timed | None = None
    peak_tflops: float | None = None  # of one device, where the site states it

    def runnable(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.cannot_run is None]
