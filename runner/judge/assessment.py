"""What comparing one attempt with its reference has shown."""

from __future__ import annotations

from dataclasses import dataclass, field

from runner.judge.deviation import Deviation
from runner.judge.logs.comparison import LogComparison
from runner.judge.noise import Band
from runner.judge.references import ReferenceKey
from runner.judge.verdict import Finding
from runner.store.attempt import Attempt, Check

EVERYTHING = (0, "")  # in `Assessment.missing`, for a measure that was not recorded at all
FAILURES = ("crash", "hang")


@dataclass
class Assessment:
    """An attempt with its findings, and with the deviations and bands that they come from."""

    attempt: Attempt
    reference_key: ReferenceKey
    findings: list[Finding] = field(default_factory=list)
    deviations: dict[str, Deviation] = field(default_factory=dict)
    bands: dict[str, Band] = field(default_factory=dict)
    missing: dict[str, set[tuple[int, str]]] = field(default_factory=dict)  # by measure, its steps and tensors
    checks: dict[str, Check] = field(default_factory=dict)
    log: LogComparison | None = None  # of a user's command or log. The deviations are then those of its probes
    gap: str | None = None  # why having no findings does not show that the attempt is right
    nearly_right: bool = False  # its gap keeps it from passing, and not from serving as a wrong candidate's baseline
    is_probed: bool = False  # it is a command, and its probes were compared
    notes: list[str] = field(default_factory=list)  # on that comparison

    @property
    def compared(self) -> set[str]:
        """The names of the measures and checks that were compared, in full or in part."""
        return {*self.deviations, *self.checks}

    @property
    def right(self) -> bool:
        """Whether it is shown to be right."""
        return not self.findings and self.gap is None

    @property
    def failure(self) -> Finding | None:
        """Its crash or hang, if it has one."""
        return next((finding for finding in self.findings if finding.signal in FAILURES), None)

    @property
    def usable(self) -> bool:
        """Whether it can serve as a baseline to compare another wrong attempt with."""
        return self.failure is None and not any(finding.shape == "nan" for finding in self.findings)
