"""The plan of a run: its cells, and what each is measured against."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field, field_validator

from runner.config.record import Record, stored_as
from runner.config.settings import CommandSettings, Recipe
from runner.plan.axes import DEFAULTS, Value
from runner.plan.models import Model
from runner.protocol.scenarios import SCENARIOS, Scenario


class Cell(Record):
    id: str
    axes: dict[str, Value]
    ranks: int
    global_batch: int
    micro_batch: int
    max_grad_norm: float
    autocast: bool  # its half precision is torch.autocast over fp32 weights
    ds_config: dict[str, Any] | None
    # The cells of one group must reach the same result, so they share a reference.
    reference_group: str = stored_as("family")
    cannot_run: str | None = None  # why this hardware is not enough
    follows: dict[str, Any] = Field(default_factory=dict)  # what the reference takes from the user's config
    unfollowed: str | None = None  # what it cannot take, so that the cell is its own control
    shown: list[str] | None = None  # the axes that mean something for it, where not all do

    @field_validator("axes")
    @classmethod
    def _a_run_from_before_an_axis_has_its_default(cls, given: dict[str, Value]) -> dict[str, Value]:
        return DEFAULTS | given

    @property
    def relevant_axes(self) -> dict[str, Value]:
        return {name: value for name, value in self.axes.items() if self.shown is None or name in self.shown}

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


class Requested(Record):
    """A cell, a value of an axis or a config that the user named. The run qualifies only if a cell tests it."""

    name: str
    cells: list[str]  # any one of which tests it
    left_out: str = ""  # why the plan has no such cell
    typed: bool = True  # false for a value that only a sweep's file names


class Timed(Record):
    """How each cell is timed."""

    steps: int
    warm_up: int
    message_bytes: list[int]


class PlannedCommand(CommandSettings):
    """The user's command, as planned."""

    folder: str = ""  # where it was typed
    uses: list[str] = Field(default_factory=list)  # the placeholders in its templates
    digest: str = ""  # of the files that it names


class Plan(Record):
    cells: list[Cell]
    skipped: list[Skip]
    controls: dict[str, Cell]  # by family: what stands in for a reference that does not fit in one process
    models: dict[str, Model]
    coverage: str | None  # what the cells cover, where they are not the whole product of the axes
    device: Literal["cpu", "cuda"]
    procs_per_node: int
    ranks_per_gpu: int = 1  # in the cell that has the most
    steps: int
    seq_len: int
    seed: int
    data: str | None  # a digest of the user's own text
    recipe: Recipe
    reference: Literal["auto", "process", "control"]
    timed: Timed | None = None
    peak_tflops: float | None = None  # of one device, where the site states it
    command: PlannedCommand | None = None
    changed: dict[str, dict[str, Cell]] = Field(default_factory=dict)  # by stack and id, under candidate.ds_config=
    warnings: list[str] = Field(default_factory=list)
    requested: list[Requested] = Field(default_factory=list)
    overridden: dict[str, list[str]] = Field(default_factory=dict)  # by config, its own values that no cell has

    def on(self, stack: str, cell: Cell) -> Cell:
        return self.changed.get(stack, {}).get(cell.id, cell)

    def every_cell(self) -> list[Cell]:
        return [*self.runnable(), *(cell for cells in self.changed.values() for cell in cells.values())]

    def own_controls(self) -> dict[str, str]:
        """By family, the command's cell that is its control, and so is not run a second time."""
        ids = {cell.id for cell in self.cells} if self.command else set()
        return {reference_group: control.id for reference_group, control in self.controls.items() if control.id in ids}

    def untestable(self) -> dict[str, str]:
        """By name, with the reason, what was requested and can be seen before the run to have no cell."""
        hindered = {cell.id: cell.cannot_run for cell in self.cells if cell.cannot_run}
        return {
            one.name: f"It cannot run here: {hindered[one.cells[0]]}." if one.cells else one.left_out
            for one in self.requested
            if all(name in hindered for name in one.cells)
        }

    def runnable(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.cannot_run is None]
