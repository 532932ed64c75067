"""What the judge returns. `verdict.json` is this, as JSON, where a value that is not finite is null."""

from __future__ import annotations

from collections import Counter
from typing import Any, Literal

from pydantic import ConfigDict, Field

from runner.config.record import Record
from runner.judge.measures import OF_COSTS
from runner.plan.axes import Value
from runner.plan.cells import Skip
from runner.protocol.version import FORMAT

Outcome = Literal["regression", "fail", "flaky", "incomplete", "known", "preexisting", "fixed", "skipped", "pass"]
Shape = Literal["nan", "factor", "frozen", "spike", "drift", "offset"]
Phase = Literal["loading", "forward", "backward", "reduction", "update", "save"]
GrowthKind = Literal["function", "operator", "kernel"]
BLOCKING: tuple[Outcome, ...] = ("regression", "fail", "flaky")


class Explanation(Record):
    """A known issue or a waiver that covers a finding."""

    title: str
    link: str | None
    fixed_in: str | None
    waiver: bool


class Location(Record):
    """Where a cell first goes wrong."""

    step: int
    phase: Phase
    module: str  # as `named_modules` names it, so the model itself is ""
    ranks: list[int]  # empty where they cannot be told
    summary: str


class ChangedSetting(Record):
    """A library's setting whose value in use differs between the stacks."""

    name: str  # `ds.KEY` or `trainer.KEY`
    before: Any
    after: Any


class Cause(Record):
    """Settings that explain a cell's findings. The candidate was right once they had their old values."""

    settings: list[ChangedSetting]
    summary: str


class Finding(Record):
    """One thing that is wrong with one attempt."""

    model_config = ConfigDict(allow_inf_nan=True)

    stack: Literal["baseline", "candidate"]
    signal: str
    measure: str
    step: int
    summary: str
    attempt: str  # its folder, within the run folder
    of_reference: bool = False  # it is the stack's one-process reference that is off, not the cell
    shape: Shape | None = None
    observed: float | None = None
    expected: float | None = None
    band: float | None = None
    excess: float | None = None  # the deviation over the band
    factor: float | None = None
    factor_names: list[str] = Field(default_factory=list)
    tensors: list[str] = Field(default_factory=list)  # the worst first
    share_of_tensors: float | None = None  # that are outside their band
    signature: str | None = None  # of a crash, without what differs from run to run
    traceback: str | None = None
    blocks: bool = False
    explanations: list[Explanation] = Field(default_factory=list)
    location: Location | None = None  # these two only on the first finding of a group's cheapest cell
    cause: Cause | None = None
    slower_in: str = ""  # of a slowdown, sentences on the phase and the function that grew most

    @property
    def relative(self) -> bool:
        """Whether it shows only beside the baseline. Any other needs just the stack and its own reference."""
        return self.of_reference or self.signal in (*OF_COSTS, "feature", "applied", "setup", "data")


class Costs(Record):
    """What one cell costs on one stack. Times are in seconds, and are medians over the timed runs if there are any."""

    model_config = ConfigDict(allow_inf_nan=True)

    timed_runs: int = 0
    tokens_per_second: float | None = None
    tokens_per_second_per_device: float | None = None
    step_time: dict[str, float] = Field(default_factory=dict)  # min, p10, median, mean, p90 and max
    forward_time: float | None = None
    backward_time: float | None = None
    optimizer_time: float | None = None
    start_time: float | None = None
    load_time: float | None = None
    flop_utilisation: float | None = None
    slowest_rank: int | None = None
    peak_device_bytes: float | None = None
    peak_host_bytes: float | None = None
    device_growth: float | None = None  # bytes a step
    host_growth: float | None = None
    collectives: float | None = None  # a step
    collective_bytes: float | None = None
    python_calls: float | None = None  # these two a step, in the profiled run
    operator_calls: float | None = None
    bus_bandwidth: dict[str, dict[int, float]] = Field(default_factory=dict)  # bytes a second, by collective and size
    hardware: list[str] = Field(default_factory=list)
    transports: list[str] = Field(default_factory=list)
    libraries: dict[str, str] = Field(default_factory=dict)


class Ratio(Record):
    """The candidate's cost over the baseline's, from runs in turn on the same nodes."""

    signal: str
    measure: str
    title: str
    pairs: int
    ratio: float
    low: float
    high: float
    threshold: float
    answer: Literal["worse", "better", "no worse", "too noisy"]
    interleaved: bool = False  # in every pair, the stacks took their steps in turn

    @property
    def visible(self) -> float:
        """The smallest slowdown that this many pairs would have shown: the interval rules out a larger one."""
        return max(self.threshold, self.high - 1)

    @property
    def looks_worse(self) -> bool:
        """Whether it is above the threshold, significantly or not."""
        return self.ratio > 1 + self.threshold

    def __str__(self) -> str:
        return f"{self.ratio:.3f}x ({self.low:.3f} to {self.high:.3f})"


class Growth(Record):
    """A function, an operator or a kernel that takes the candidate longer. The figures are for one profiled step."""

    kind: GrowthKind
    name: str
    caller: str
    calls_before: float
    calls_after: float
    seconds_before: float
    seconds_after: float

    @property
    def added_seconds(self) -> float:
        """How much longer it takes."""
        return self.seconds_after - self.seconds_before


class SeriesResult(Record):
    """One logged series against that of the run which it is held to. The figures are relative: 0.01 is 1%."""

    model_config = ConfigDict(allow_inf_nan=True)

    signal: str
    measure: str
    title: str
    points: int
    difference: float | None  # of a curve, over its last tenth
    smallest_visible: float | None  # the smallest lasting change that would have been a finding
    answer: Literal["agrees", "differs", "worse", "better", "no worse"]


class StackResult(Record):
    """How one cell went on one stack."""

    model_config = ConfigDict(allow_inf_nan=True)

    status: str
    attempts: int
    first_loss: float | None = None
    last_loss: float | None = None
    loss_gap: float | None = None  # the largest relative difference from the reference's loss
    tokens_per_second: float | None = None
    missing: list[str] = Field(default_factory=list)
    costs: Costs = Costs()


class CellVerdict(Record):
    """The outcome of one cell for one candidate."""

    id: str
    candidate: str
    axes: dict[str, Value]
    architecture: str = ""  # transformers' class of its model, where the runner prepared that
    outcome: Outcome
    reason: str = ""
    findings: list[Finding] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    stacks: dict[str, StackResult] = Field(default_factory=dict)  # "baseline" and "candidate"
    bitwise_equal: bool | None = None  # the two stacks' losses and final weights
    confirmed: bool = False  # it went wrong again in spawned processes
    ran: str = ""  # what a command's probes saw it run, on the last stack. Empty where it rests on its logs alone
    ratios: list[Ratio] = Field(default_factory=list)
    growth: list[Growth] = Field(default_factory=list)  # where its steps are slower, what grew most
    series: list[SeriesResult] = Field(default_factory=list)  # of a command or a log, those that were judged
    unjudged_series: list[str] = Field(default_factory=list)  # the others, as the logs name them
    timing_gap: str = ""  # why its costs have no answer, which no waiver hides
    pairs_wanted: int = 0  # in all, where more timed runs could give one
    reruns_wanted: list[str] = Field(default_factory=list)  # the stacks on which one more run of it could decide

    @property
    def tested(self) -> bool:
        """False if it was skipped, or crashes on both stacks with no waiver. An incomplete cell may yet be tested."""
        if self.outcome != "preexisting":
            return self.outcome != "skipped"
        crashes = [finding for finding in self.findings if finding.stack == "candidate" and finding.signature]
        return all(any(explanation.waiver for explanation in crash.explanations) for crash in crashes)

    @property
    def was_timed(self) -> bool:
        """Whether a timed run of it has ended well, on either stack."""
        return any(result.costs.timed_runs for result in self.stacks.values())

    @property
    def lead(self) -> Finding | None:
        """The finding that best explains the outcome."""
        side = "baseline" if self.outcome == "fixed" else "candidate"
        return min(self.findings, key=lambda finding: (not finding.blocks, finding.stack != side), default=None)

    def with_lead(self, **changes: Any) -> CellVerdict:
        """A copy in which those fields of the first finding are changed."""
        lead = self.lead
        findings = [finding.model_copy(update=changes) if finding is lead else finding for finding in self.findings]
        return self.model_copy(update={"findings": findings})

    def with_note(self, note: str) -> CellVerdict:
        """A copy with one more note."""
        return self.model_copy(update={"notes": [*self.notes, note]})


class Group(Record):
    """Cells that went wrong alike."""

    candidate: str
    outcome: Outcome
    cells: list[str]  # the cheapest first
    condition: str


class Untested(Record):
    """Something that the user named and no cell tested."""

    candidate: str
    name: str  # a cell, AXIS=VALUE, a package, or a part of a model
    reason: str  # the cause and the cure
    waiver: str | None = None  # the title of the one that accepts it


class UncheckedIssue(Record):
    """A known issue of the candidate that the baseline does not have, and that no cell would have shown."""

    candidate: str
    explanation: Explanation
    cell: dict[str, Value]  # the axes of one that would


class PackageReach(Record):
    """How many of the functions in one library's training code the cells ran."""

    package: str
    functions: int
    functions_run: int
    changed: int  # the functions that differ from the baseline's, or are new
    changed_run: int
    changed_lines: int
    changed_lines_run: int  # those in a function that was run. Not every line of it need have been


class ChangedFunction(Record):
    """A function that differs from the baseline's, or is new."""

    file: str
    line: int
    name: str
    lines: int  # of code, that differ


class Reach(Record):
    """What the cells ran of one candidate's training code."""

    candidate: str
    packages: list[PackageReach]
    largest_not_run: list[ChangedFunction]


DEEPSPEED_CONFIG = "DeepSpeed's config"


class KeyChange(Record):
    """How one key of a library's config differs in a candidate."""

    candidate: str
    config: str = DEEPSPEED_CONFIG  # or the name of a class, such as LoraConfig
    key: str
    change: Literal["new default", "gone", "new"]
    before: Any = None  # the defaults, where they differ
    after: Any = None


class Verdict(Record):
    """The outcome of a whole run. `qualified` is None where it is undecided."""

    format: int = FORMAT
    qualified: bool | None
    cells: list[CellVerdict]
    skipped: list[Skip]
    groups: list[Group]
    bands: dict[str, float]  # those that the user set
    stale_waivers: list[str]
    unfinished: str = ""  # what carrying the run on would do
    untested: list[Untested] = Field(default_factory=list)
    unused_changes: dict[str, list[str]] = Field(default_factory=dict)  # by candidate, packages that no cell used
    unchecked_issues: list[UncheckedIssue] = Field(default_factory=list)
    reach: list[Reach] = Field(default_factory=list)
    key_changes: list[KeyChange] = Field(default_factory=list)
    newest_qualified: str | None = None  # its label, among several candidates that differ in their versions

    @property
    def exit_status(self) -> int:
        """0 if it qualifies, 1 if not, and 3 if that is undecided."""
        return {True: 0, False: 1, None: 3}[self.qualified]

    def qualifies(self, candidate: str) -> bool | None:
        """The answer for one candidate, by its label."""
        return qualified(
            [cell for cell in self.cells if cell.candidate == candidate],
            [gap for gap in self.untested if gap.candidate == candidate],
        )

    def cell(self, candidate: str, cell_id: str) -> CellVerdict:
        """One cell's verdict for one candidate, by its label."""
        return next(cell for cell in self.cells if (cell.candidate, cell.id) == (candidate, cell_id))


def qualified(cells: list[CellVerdict], untested: list[Untested]) -> bool | None:
    """False if any cell blocks, None if anything is undecided or untested, and otherwise True."""
    counts = Counter(cell.outcome for cell in cells)
    if any(counts[outcome] for outcome in BLOCKING):
        return False
    with_evidence = {cell.candidate for cell in cells if cell.tested}
    if counts["incomplete"] or not cells or with_evidence != {cell.candidate for cell in cells}:
        return None
    return True if all(gap.waiver for gap in untested) else None
