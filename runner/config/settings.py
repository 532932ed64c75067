"""The composed config, typed. The defaults are in conf/config.yaml, not here."""

from __future__ import annotations

from typing import Annotated, Any, Literal, get_args

from pydantic import Field, field_validator, model_validator

from runner.config.numbers import Count, Fraction, Positive, Whole
from runner.config.record import Record
from runner.config.sections import ANY_CASE, Public
from runner.config.site import Device, Site

LauncherName = Literal["local", "slurm", "k8s"]
LAUNCHERS = get_args(LauncherName)


class Recipe(Record):
    """The optimizer and learning rate schedule that cells train with."""

    lr: Positive | None
    beta1: Fraction
    beta2: Fraction
    eps: Positive
    weight_decay: float = Field(ge=0)
    max_grad_norm: float = Field(ge=0)
    warmup_steps: int = Field(ge=0)


class Timeouts(Record):
    """The seconds that a task may take to start, and for one step, before it counts as hung."""

    start: Positive
    step: Positive


class BandSettings(Record):
    """Relative bands that the user sets in place of the measured ones."""

    loss: Positive | None = None
    grad_norm: Positive | None = None
    gradients: Positive | None = None
    update: Positive | None = None
    weights: Positive | None = None
    lr: Positive | None = None
    optimizer: Positive | None = None
    generate: Positive | None = None
    init: Positive | None = None
    step_time: Positive | None = None
    bandwidth: Positive | None = None
    memory: Positive | None = None
    collectives: Positive | None = None

    def by_signal(self) -> dict[str, float]:
        """Return the bands that are set, by signal name."""
        return self.model_dump(exclude_none=True)


class TimingSettings(Record):
    """Whether and how the speeds of the stacks are compared."""

    enabled: bool | None = None  # with neither true nor false, only the spot checks are timed
    spot_checks: list[dict[str, Any]] = Field(default_factory=list)  # conditions, each of which picks one cell
    interleave: bool = True
    steps: Annotated[Whole, Field(ge=3)] = 20
    warm_up: Count = 3
    repeats: Annotated[Whole, Field(ge=3)] | None = None  # the budget; with none, it follows a run's length
    message_bytes: list[Annotated[Whole, Field(ge=4)]] = Field(default_factory=list)


class TriplesSettings(Record):
    """Axes of which every three-way combination is to be covered."""

    axes: list[str]
    where: dict[str, Any] = Field(default_factory=dict)


class Cover(Record):
    """Asks for a covering subset of the matrix, in place of every combination."""

    triples: list[TriplesSettings] = Field(default_factory=list)
    apart: list[dict[str, Any]] = Field(default_factory=list)


class CommandSettings(Record):
    """The user's own job. docs/own-job.md explains each key."""

    run: Public
    per: Annotated[Literal["rank", "node"], ANY_CASE] = "rank"
    prepare: Public | None = None
    resume: Public | None = None
    probes: bool = True
    config: str | None = None
    files: list[str] = Field(default_factory=list)
    metrics: str | None = None
    pattern: str | None = None
    series: dict[str, str] = Field(default_factory=dict)
    repeats: Annotated[Whole, Field(ge=0)] = 2
    silence: Positive = 900


class LauncherSettings(Record):
    """Which launcher runs the jobs."""

    name: Annotated[LauncherName, ANY_CASE]


class Settings(Record):
    """Every setting of a run."""

    sweep: str | None = None
    stack: dict[str, Any]
    launcher: LauncherSettings
    site: Site

    matrix: dict[str, Any]
    paired: list[dict[str, Any]]
    exclude: list[dict[str, Any]]
    include: list[dict[str, Any]]
    optional: dict[str, list[dict[str, Any]]] = Field(default_factory=dict)
    from_schema: bool = False
    on_gpus: dict[str, Any]
    cover: Cover | None
    only: list[dict[str, Any]] = Field(default_factory=list)
    cells: list[str]
    ds_config: list[str] = Field(default_factory=list)
    command: CommandSettings | None = None

    baseline: dict[str, Any]
    candidate: dict[str, Any]
    allow_same: bool

    steps: Annotated[Whole, Field(ge=2)]
    seq_len: Annotated[Whole, Field(ge=4)]
    global_batch: Count | None
    micro_batch: Count | None
    seed: Annotated[Whole, Field(ge=0, lt=2**63)]
    data: str | None
    trust_remote_code: bool = False
    recipe: Recipe

    device: Device | None
    procs_per_node: Count | None
    ranks_per_gpu: Count | None = None
    isolation: Annotated[Literal["fork", "spawn"], ANY_CASE] | None
    timeouts: Timeouts
    tries: Count
    confirm: bool = True
    diagnose: bool = True
    also_test: list[str] = Field(default_factory=list)

    reference: Annotated[Literal["auto", "process", "control"], ANY_CASE]
    control: dict[str, Any]
    timing: TimingSettings = TimingSettings()
    bands: BandSettings
    waivers: str | None

    out: str | None
    cache: bool

    @field_validator(
        "matrix", "optional", "on_gpus", "baseline", "candidate", "control", "timing", "bands", mode="before"
    )
    @classmethod
    def _none_to_empty_mapping(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_validator("paired", "exclude", "include", "only", "cells", "ds_config", mode="before")
    @classmethod
    def _to_list(cls, value: Any) -> Any:
        if value is None:
            return []
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_batch_sizes(self) -> Settings:
        if self.global_batch and self.micro_batch:
            raise ValueError("global_batch and micro_batch each determine the other. Set one, and the other to null.")
        return self
