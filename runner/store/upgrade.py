"""What `upgrade` has found. `upgrade.json` is this, as JSON."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from runner.config.record import Record
from runner.protocol.version import FORMAT

FILE = "upgrade.json"
SetOutcome = Literal["qualified", "not qualified", "undecided", "does not install", "untested"]


class TriedSet(Record):
    """How one set of versions went."""

    moves: dict[str, str]  # by package, the version of each that differs from the baseline's
    outcome: SetOutcome
    reason: str = ""  # for one that qualifies, any faults that it has even so
    cells: dict[str, str] = Field(default_factory=dict)  # by id, the outcome of each that was run
    folder: str | None = None  # of its run, within the upgrade's


class HeldBack(TriedSet):
    """A release that is newer than the recommended one, tried with the recommended versions of the other packages."""

    package: str
    version: str


class Upgrade(Record):
    """The answer, or why there is none."""

    format: int = FORMAT
    baseline: dict[str, str] = Field(default_factory=dict)  # the versions of the packages that were free to move
    fixed: dict[str, str] = Field(default_factory=dict)  # the other `candidate.` keys, which every set had
    pins: dict[str, str] = Field(default_factory=dict)  # the recommended versions. Empty without an answer
    install: str = ""  # the command that leads there from the baseline
    held_back: list[HeldBack] = Field(default_factory=list)
    passed_over: dict[str, list[str]] = Field(default_factory=dict)  # the releases between the baseline and the answer
    out_of_range: dict[str, list[str]] = Field(default_factory=dict)
    recommended: TriedSet | None = None
    scope: list[str] = Field(default_factory=list)  # what the recommended set's run did not cover
    no_answer: str = ""
    trials: list[TriedSet] = Field(default_factory=list)

    @property
    def condition(self) -> str:
        """A sentence on what else the answer was run with. Empty if nothing."""
        keys = " ".join(f"{key}={value}" for key, value in self.fixed.items())
        return f"It holds only with {keys}." if keys else ""
