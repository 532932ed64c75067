"""Which traced runs a failing cell needs: its own, one that it should equal, and a repeat of that with noise."""

from __future__ import annotations

from dataclasses import dataclass

from runner.judge import timed_runs
from runner.judge.measures import OF_COSTS
from runner.judge.references import ReferenceKey, References
from runner.judge.verdict import CellVerdict
from runner.plan.cells import Cell
from runner.store.attempt import Attempt, Evidence
from runner.store.manifest import Manifest, Stack

# A crash has its traceback, and the other signals are not about the arithmetic of a training step.
_TRACED_SIGNALS = (
    *("weights", "loss", "grad_norm", "gradients", "update"),
    *("optimizer", "lr", "applied", "replicas", "tied", "resume"),
)
_SPLIT_LAYERS = ("tp", "autotp")  # whose activations the reference does not have
_FIRST_STEPS = 4
_LAST_STEPS = 12


@dataclass(frozen=True)
class TracedRun:
    """A run of a cell or of its reference, with hooks on its modules."""

    stack: str
    cell: Cell
    last_step: int
    reference: ReferenceKey | None = None  # that is run in place of the cell
    with_noise: bool = False
    resumes: bool = False  # it runs to its end, and is then resumed

    @property
    def task(self) -> str:
        """The name of its task."""
        parts = ["traced", self.reference.task() if self.reference else self.cell.id, f"step{self.last_step}"]
        if self.with_noise:
            parts.append("noise")
        if self.resumes:
            parts.append("resume")
        return ".".join(parts)

    @property
    def steps(self) -> list[int]:
        """Those that are recorded. All of a long run's would take gigabytes."""
        every_step = range(1, self.last_step + 1)
        return sorted({*every_step[:_FIRST_STEPS], *every_step[-_LAST_STEPS:]})

    def attempt(self, evidence: Evidence) -> Attempt | None:
        """What its hooks recorded, once it has ended."""
        attempt = evidence.first_ended(self.stack, self.task)
        return attempt.measured if attempt else None


@dataclass(frozen=True)
class TracedRuns:
    """The three runs for one failing cell."""

    failing: TracedRun
    expected: TracedRun
    noisy: TracedRun

    @property
    def against(self) -> str:
        """What the cell is compared with, in words."""
        if self.failing.resumes:
            return "the unbroken run"
        return f"the {self.expected.reference.kind}" if self.expected.reference else "the baseline"


def of(manifest: Manifest, evidence: Evidence, candidate: Stack, judged: CellVerdict) -> TracedRuns | None:
    """None for a cell whose first finding hooks cannot place.

    The same cell on the baseline is the best to compare with, since its ranks have the same rows, and often the very
    same values. Where that is wrong too, or there is none, the reference serves.
    """
    plan = manifest.plan
    lead = judged.lead
    cell = next(cell for cell in plan.cells if cell.id == judged.id)
    attempts = evidence.of(candidate.name, cell.id)
    if lead is None or lead.signal not in _TRACED_SIGNALS or timed_runs.is_timed_run(lead.attempt) or not attempts:
        return None
    if cell.as_production or not (cell.scenario.trains if plan.is_built_in else judged.ran):  # hooks would hide a race
        return None

    last_step = max(lead.step, min(plan.steps, _LAST_STEPS if plan.is_built_in else _FIRST_STEPS))
    failing = TracedRun(candidate.name, cell, last_step, resumes=lead.signal == "resume")
    stack = manifest.baseline.name
    key = None
    if not _baseline_is_right(judged):
        references = References(evidence, [stack.name for stack in manifest.stacks], plan)
        differs_by_design = cell.lossy or cell.shuffles or cell.axes["parallel"] in _SPLIT_LAYERS
        if references.is_the_control(cell) or (differs_by_design and not failing.resumes):
            return None
        key = references.key_of(cell, attempts[0])
        stack = stack if lead.of_reference else candidate.name
    expected = TracedRun(stack, cell, last_step, key)
    return TracedRuns(failing, expected, TracedRun(stack, cell, last_step, key, with_noise=True))


def _baseline_is_right(judged: CellVerdict) -> bool:
    if "candidate" not in judged.stacks or judged.stacks["baseline"].status != "ok":
        return False
    return all(finding.stack != "baseline" or finding.signal in OF_COSTS for finding in judged.findings)
