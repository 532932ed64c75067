"""The `spec` of each kind of task: all that the worker needs to run it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

# The last steps of a timed run, in which forward, backward and optimizer are timed apart. That costs synchronisation,
# so they do not count towards the step time.
PHASED_STEPS = 3
COMMAND_PHASES = (2, 4)  # in which a user's job trains, and resumes. Phase 1 prepares, and phase 3 reads the results


@dataclass(frozen=True)
class WeightsSpec:
    """Asks for a checkpoint in `folder`: one trained from `config` and a seed, or else the one in `source`."""

    folder: str
    config: dict[str, Any]
    seed: int
    steps: int
    source: str | None = None
    for_a_command: bool = False  # which may train it for any task
    task: str = "auto"
    trust_remote_code: bool = False  # the Python files in `source` may run
    shrink: bool = False  # `config` is that of a large model. Only then do the next two count
    ranks: int = 1  # each size keeps the divisors that it shares with this number
    seq_len: int = 0


@dataclass(frozen=True)
class BatchesSpec:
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
class TrainingSpec:
    """Asks for one training run: a cell, a reference, or one of a reference's repeats."""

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
    router_loss: str = "default"
    parallel: str = "zero"
    adapter: str = "none"
    optimizer: str = "adamw"
    schedule: str = "warmup"
    checkpointing: str = "none"
    resume_from: str = "step"
    run_as: str = "probed"
    loop: str = "plain"
    defaults: str = "recipe"
    trl: str = ""  # `sft` or `dpo` in a cell of that driver, and in its reference
    ds_keys: list[str] = field(default_factory=list)  # those of `ds_config` that `matrix.ds.*` has set, dotted
    trainer_options: dict[str, Any] = field(default_factory=dict)
    peft_options: dict[str, Any] = field(default_factory=dict)
    autocast: bool = False  # half precision by torch.autocast over fp32 weights, not by half-precision weights
    unbuilt_op: str = ""  # why an op that this needs could not be compiled
    probes: bool = True
    records_reach: bool = False  # which of the libraries' functions it calls
    row_order: int = 0  # above 0, seeds a shuffle of the rows within each global batch
    keeps_micro_batches: bool = False  # the loss may depend on which rows share one, so a shuffle keeps them together
    noise_seed: int = 0  # above 0, it is a repeat of a reference or a control that is made to round differently
    wider: bool = False  # the reference's repeat in higher precision
    skipped_steps: list[int] = field(default_factory=list)  # fp16 overflows for the reference to replay
    timed_steps: int = 0  # above 0, it is a timed run: no probes, and no deterministic mode
    profiled: bool = False  # the timed run is profiled, and not timed
    message_bytes: list[int] = field(default_factory=list)  # for the network scenario
    # Of the user's config: its `optimizer` in torch's terms, its `scheduler`, and `default_clipping` if it has none.
    follows: dict[str, Any] = field(default_factory=dict)
    traced_steps: list[int] = field(default_factory=list)  # with any, it records those steps module by module
    traced_noise: bool = False  # it is the traced run that is made to round differently
    last_step: int | None = None  # a traced run ends after it
    old_settings: dict[str, Any] = field(default_factory=dict)  # by `ds.KEY` or `trainer.KEY`, the baseline's values

    @property
    def is_undisturbed(self) -> bool:
        """Whether it trains as a user's job would: with no probes between its steps, and no deterministic mode."""
        return self.timed_steps > 0 or self.run_as == "production"


@dataclass(frozen=True)
class CommandSpec:
    """Asks for one run of the user's own command. docs/own-job.md explains the fields of `command.*`."""

    run: str
    per: str
    prepare: str | None
    metrics: str | None
    pattern: str | None
    series: dict[str, str]
    folder: str  # its working directory
    config: str | None  # the template of its config file
    ds_config: dict[str, Any]
    values: dict[str, str]  # of the placeholders that the plan knows
    precision: str
    weights: str | None = None
    accelerate_config: dict[str, Any] | None = None  # the user's, with the cell's settings
    resume: str | None = None  # the command of a fourth phase
    probes: bool = True
    last_step: int | None = None  # the job is ended after it
    noise_seed: int = 0  # above 0, it is a repeat that is made to round differently
    as_production: bool = False
    timed_steps: int = 0  # above 0, it is a timed run
    profiled: bool = False  # these three are as in `TrainingSpec`
    traced_steps: list[int] = field(default_factory=list)
    old_settings: dict[str, Any] = field(default_factory=dict)
