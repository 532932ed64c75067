"""The plan of a run: its cells, and what each is measured against."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from runner.config.record import Record, stored_as
from runner.config.settings import CommandSettings, Recipe
from runner.plan.axes import BUILT_IN, Value
from runner.plan.models import Model
from runner.protocol.placement import Device, Placement
from runner.protocol.scenarios import SCENARIOS, Scenario
from runner.protocol.task_specs import PHASED_STEPS


class Cell(Record):
    """One training setup to test. Each stack runs it, and its results are compared with its reference's.

    Attributes:
        id: Its name in reports and paths, built from its axes.
        axes: The value of every axis.
        ranks: The world size, over all nodes.
        global_batch: The rows in one optimizer step, over all ranks.
        micro_batch: The rows in one forward pass on one rank.
        max_grad_norm: The norm that gradients are clipped to.
        autocast: Whether its half precision is torch.autocast over fp32 weights.
        ds_config: Its DeepSpeed config, or None if it does not use DeepSpeed.
        reference_group: Names the cells that must reach the same result, and so share a reference.
        cannot_run: Why this hardware is not enough for it, or None.
        follows: The settings that its reference takes from the user's config, such as the optimizer.
        unfollowed: A feature of the user's config that plain PyTorch lacks. The cell is then its own control.
        shown: The axes that affect it, or None if all do. Only some axes reach a user's command.
        accelerate_config: Its version of the user's accelerate config, where their command is given that.
        keeps_micro_batches: Whether its loss may depend on which rows share a micro-batch. Its reference then has
            the very same ones.
        optional: Whether only a sweep's `optional` has it. It may set a key that a stack no longer has.
    """

    id: str
    axes: dict[str, Value]
    ranks: int
    global_batch: int
    micro_batch: int
    max_grad_norm: float
    autocast: bool
    ds_config: dict[str, Any] | None
    reference_group: str = stored_as("family")
    cannot_run: str | None = None
    follows: dict[str, Any] = Field(default_factory=dict)
    unfollowed: str | None = None
    shown: list[str] | None = None
    accelerate_config: dict[str, Any] | None = None
    keeps_micro_batches: bool = False
    optional: bool = False

    @field_validator("axes")
    @classmethod
    def _fill_in_missing_axes(cls, stored: dict[str, Value]) -> dict[str, Value]:
        """A run that was stored before an axis existed gets that axis's default."""
        return BUILT_IN.defaults | stored

    @property
    def relevant_axes(self) -> dict[str, Value]:
        """The axes that affect this cell, with their values."""
        return {name: value for name, value in self.axes.items() if self.shown is None or name in self.shown}

    @property
    def nodes(self) -> int:
        """The number of nodes that it runs on."""
        return int(self.axes["nodes"])

    @property
    def procs_per_node(self) -> int:
        """The number of ranks on each node."""
        return self.ranks // self.nodes

    @property
    def model(self) -> str:
        """The name of its model, which is a key of `Plan.models`."""
        return str(self.axes["model"])

    @property
    def task(self) -> str:
        """What the runner prepares its model for. With a command, an axis of that name is the user's own."""
        return "auto" if self.axes["scenario"] == "command" else str(self.axes["task"])

    @property
    def layout(self) -> str:
        """How its documents are laid out in rows."""
        return str(self.axes["rows"]) if self.scenario.trains else "even"

    @property
    def scenario(self) -> Scenario:
        """What it does with the model: train, resume, export and so on."""
        return SCENARIOS[str(self.axes["scenario"])]

    @property
    def as_production(self) -> bool:
        """Whether it trains with no probes, and with its streams delayed."""
        return self.axes["run_as"] == "production"

    @property
    def has_costs(self) -> bool:
        """Whether its time, memory and communication are compared."""
        return (self.scenario.trains or self.axes["scenario"] == "command") and not self.as_production

    @property
    def shuffles(self) -> bool:
        """Whether the library shuffles its batches, so that no reference sees them in the same order."""
        return self.axes["resume_from"] == "epoch"

    @property
    def lossy(self) -> bool:
        """Whether it quantizes weights or gradients, and so cannot match its reference exactly."""
        return self.axes["quantize"] != "none"


class Skip(Record):
    """A combination of axes that cannot work on any stack, and the reason. It is reported, and never run."""

    id: str
    axes: dict[str, Value]
    reason: str


class Requested(Record):
    """A cell, a value of an axis or a config that the user named. The run qualifies only if a cell tests it.

    Attributes:
        name: A cell's id or pattern, `AXIS=VALUE`, or a config's file name.
        cells: The ids of the cells that would test it. One is enough.
        left_out: Why the plan has no such cell, if it has none.
        typed: False for a value that only a sweep's file names.
    """

    name: str
    cells: list[str]
    left_out: str = ""
    typed: bool = True


class TimingPlan(Record):
    """How each cell is timed.

    Attributes:
        steps: The steps that are measured in a timed run.
        warm_up: The steps before those, which are not measured.
        message_bytes: The message sizes at which `scenario=network` times collectives.
        interleave: Whether the stacks take their steps in turn, where they can.
        spot_checks: The ids of the few cells that are timed, or None if all are.
    """

    steps: int
    warm_up: int
    message_bytes: list[int]
    interleave: bool = True
    spot_checks: list[str] | None = None

    @property
    def all_steps(self) -> int:
        """Those that a timed run takes."""
        return self.warm_up + self.steps + PHASED_STEPS


class PlannedCommand(CommandSettings):
    """The user's command, with what planning found out about it.

    Attributes:
        folder: The working directory in which it was typed.
        uses: The placeholders in its templates.
        digest: A digest of its templates and of the files that it copies.
        cut_short: Whether it is ended after the plan's `steps`. It is where the user has set those.
    """

    folder: str = ""
    uses: list[str] = Field(default_factory=list)
    digest: str = ""
    cut_short: bool = False


class LogComparison(Record):
    """Two logs that `compare` read, and how many `repeats` of the baseline's came with them."""

    repeats: int


class Plan(Record):
    """Everything that a run will do, decided before anything starts. It is stored in the run folder.

    Attributes:
        cells: The cells to test, including those that this hardware cannot run.
        skipped: The combinations that cannot work.
        controls: By reference group, the cell that replaces a reference that does not fit in one process.
        models: The models of the cells, by name.
        optional_models: Those that the user did not name one by one. A run can qualify without testing them.
        trust_remote_code: Whether a model's own Python files may run.
        coverage: A sentence on what the cells cover, if they are not the whole product of the axes.
        device: What the cells train on.
        procs_per_node: The ranks on each node, for cells that do not set that axis.
        ranks_per_gpu: The most ranks that share one GPU in any cell.
        shared_gpus: The number of GPUs that ranks may share, or None if each must have its own.
        steps: The optimizer steps of each cell.
        seq_len: The tokens in each row.
        seed: The seed of the run.
        data: A digest of the user's own text, or None for the built-in text.
        recipe: The optimizer's and the schedule's hyperparameters. None for logs, which do not state them.
        reference: Whether cells are compared with plain PyTorch in one process, or with their control.
        timed: How the cells are timed, or None if they are not.
        peak_tflops: The peak speed of one device, if the site states it.
        command: The user's own command, or None for the built-in cells.
        logs: The logs that are compared, where nothing is run at all.
        changed: By stack and cell id, the cells as they are under `candidate.ds_config=`.
        warnings: Remarks on the user's configs.
        requested: What the user named, and so must be tested.
        overridden: By config file, those of its values that no cell has.
    """

    cells: list[Cell]
    skipped: list[Skip]
    controls: dict[str, Cell]
    models: dict[str, Model]
    optional_models: list[str] = Field(default_factory=list)
    trust_remote_code: bool = False
    coverage: str | None
    device: Device
    procs_per_node: int
    ranks_per_gpu: int = 1
    shared_gpus: int | None = None
    steps: int
    seq_len: int
    seed: int
    data: str | None
    recipe: Recipe | None
    reference: Literal["auto", "process", "control"]
    timed: TimingPlan | None = None
    peak_tflops: float | None = None
    command: PlannedCommand | None = None
    logs: LogComparison | None = None
    changed: dict[str, dict[str, Cell]] = Field(default_factory=dict)
    warnings: list[str] = Field(default_factory=list)
    requested: list[Requested] = Field(default_factory=list)
    overridden: dict[str, list[str]] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _migrate_compared_logs(cls, stored: Any) -> Any:
        """A run folder of format 1 may describe two compared logs as a command with no text."""
        command = stored.get("command") if isinstance(stored, dict) else None
        if isinstance(command, dict) and command.get("run") == "":
            return stored | {"command": None, "logs": {"repeats": command.get("repeats")}}
        return stored

    @property
    def on_gpus(self) -> bool:
        """Whether the cells train on GPUs."""
        return Placement(self.device).on_gpus

    @property
    def is_built_in(self) -> bool:
        """Whether the cells run our own training loops, whose model, batches and probes are known."""
        return self.command is None and self.logs is None

    @property
    def control_repeats(self) -> int | None:
        """How often a control is repeated to measure noise, where the user decides that."""
        source = self.command or self.logs
        return source.repeats if source else None

    @property
    def steps_to_log(self) -> int | None:
        """The step that a log must reach, where the job is told how many to take."""
        return self.steps if self.command and "steps" in self.command.uses else None

    @property
    def times_every_cell(self) -> bool:
        """Whether the user asked for timing, and not just for a sweep that has spot checks."""
        return self.timed is not None and self.timed.spot_checks is None

    def is_timed(self, cell: Cell) -> bool:
        """Whether the cell gets timed runs."""
        if self.timed is None or not cell.has_costs:
            return False
        return self.timed.spot_checks is None or cell.id in self.timed.spot_checks

    def shares_gpus(self, ranks: int) -> bool:
        """Whether a job of that many ranks has more of them than GPUs."""
        return self.shared_gpus is not None and ranks > self.shared_gpus

    def cell_on_stack(self, stack: str, cell: Cell) -> Cell:
        """Returns the cell as `stack` runs it. It differs only for a candidate that has its own ds_config."""
        return self.changed.get(stack, {}).get(cell.id, cell)

    def all_cell_variants(self) -> list[Cell]:
        """Lists the runnable cells, and their variants under each candidate's own ds_config."""
        cells = self.runnable()
        for variants in self.changed.values():
            cells.extend(variants.values())
        return cells

    def cells_used_as_controls(self) -> dict[str, str]:
        """Finds, by reference group, the id of a command's cell that is also the control, and so runs only once."""
        if self.is_built_in:
            return {}
        cell_ids = {cell.id for cell in self.cells}
        return {group: control.id for group, control in self.controls.items() if control.id in cell_ids}

    def untestable(self) -> dict[str, str]:
        """Finds what was requested and has no runnable cell. Returns the reason for each name."""
        cannot_run = {cell.id: cell.cannot_run for cell in self.cells if cell.cannot_run}
        reasons = {}
        for requested in self.requested:
            if not requested.cells:
                reasons[requested.name] = requested.left_out
            elif all(cell_id in cannot_run for cell_id in requested.cells):
                reasons[requested.name] = f"It cannot run here: {cannot_run[requested.cells[0]]}."
        return reasons

    def models_and_tasks(self) -> list[tuple[str, str]]:
        """Lists each pair that a runnable cell has. Each has weights of its own."""
        return list(dict.fromkeys((cell.model, cell.task) for cell in self.runnable()))

    def runnable(self) -> list[Cell]:
        """Lists the cells that this hardware can run."""
        return [cell for cell in self.cells if cell.cannot_run is None]
