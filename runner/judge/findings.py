"""Puts what is wrong into a record, with a sentence that can be pasted into a bug report."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from runner.formatting import short_listing, strip_control_codes
from runner.judge import measures
from runner.judge.verdict import Finding
from runner.plan.cells import Cell
from runner.store.attempt import Attempt, Check

WORST_TENSORS = 5  # how many a finding lists
_FEW_TENSORS = 1 / 3  # as a share of all
_MAX_MESSAGE_LENGTH = 500
_NAMES_IN_A_SENTENCE = 3


@dataclass(frozen=True)
class Subject:
    """The attempt that findings are about."""

    attempt: Attempt
    cell: Cell
    against: str  # what it is measured against, in words
    of_reference: bool = False  # the attempt is the candidate's reference, measured against the baseline's

    @property
    def as_production(self) -> bool:
        """Whether the attempt ran with no probes between its steps. A twin's reference has them."""
        return self.cell.as_production and not self.of_reference

    def finding(self, signal: str, measure: str, step: int, summary: str, **details: Any) -> Finding:
        """A finding about this attempt. `details` are further fields of `Finding`."""
        stack: Literal["baseline", "candidate"] = "baseline" if self.attempt.stack == "baseline" else "candidate"
        if self.of_reference:
            where = "in the control cell" if self.against.endswith("control") else "before any cell is run"
            summary = f"The stacks differ {where}. {summary}"
        return Finding(
            stack=stack,
            signal=signal,
            measure=measure,
            step=step,
            summary=summary,
            attempt=self.attempt.folder,
            of_reference=self.of_reference,
            **details,
        )


def in_order(findings: list[Finding]) -> list[Finding]:
    """The earliest first, and within a step the best explanation first."""
    return sorted(findings, key=_rank)


def _rank(finding: Finding) -> tuple[int, float]:
    """A finding that names a few tensors says more than the loss or the norm that they have moved."""
    if finding.measure == "gradients" and finding.observed == 0:
        return finding.step, measures.precedence("loss") - 1
    names_a_few = (finding.share_of_tensors or 1) <= _FEW_TENSORS
    if finding.measure == "gradients" and names_a_few:
        return finding.step, measures.precedence("grad_norm") - 0.5
    if finding.measure == "update" and finding.shape == "frozen" and names_a_few:
        # Updates are first measured at step 4, but such a tensor has stood still since step 1.
        return 1, measures.precedence("update")
    return finding.step, measures.precedence(finding.measure)


def of_failure(subject: Subject, steps: int) -> Finding:
    """The finding for an attempt that crashed or hung, in a run of that many steps."""
    attempt = subject.attempt
    # A cell that runs as production does records its losses only at the end.
    steps_done = max([0, *attempt.measured.series("loss"), *attempt.measured.series("applied")])
    when = _when_it_failed(steps_done, steps, attempt.facts.get("doing"))
    if attempt.status == "hang":
        summary = f"Hung {when}: {attempt.summary}."
        crash_signature = "hang"
    else:
        message = " ".join(strip_control_codes(attempt.summary).split())[:_MAX_MESSAGE_LENGTH]
        summary = f"Crashed {when}, first on rank {attempt.rank}: {message}"
        crash_signature = signature(message)
    step = min(steps_done + 1, steps)
    return subject.finding(
        attempt.status, attempt.status, step, summary, signature=crash_signature, traceback=attempt.traceback
    )


def signature(message: str) -> str:
    """An error message without the addresses, paths and numbers that differ from run to run."""
    return re.sub(r"0x[0-9a-f]+|(?<!\w)/\S+|\d+", "#", " ".join(message.split()))


def of_check(subject: Subject, name: str, check: Check) -> Finding:
    """The finding for a check that some tensors fail."""
    measure = measures.find_check(name, subject.attempt)
    summary = f"{measure.title} {first_few_names(list(check.broken))} at step {check.step}."
    return subject.finding(measure.signal, name, check.step, summary, tensors=list(check.broken[:WORST_TENSORS]))


def of_extra_skips(
    subject: Subject, skipped: Collection[int], usual: Collection[int], whose: str = "the baseline"
) -> Finding:
    """The finding for more fp16 overflows than the `usual` ones, which are those of `whose`."""
    summary = f"It skipped {len(skipped)} fp16 updates as overflows, where {whose} skipped {len(usual)}."
    return subject.finding("applied", "applied", min(set(skipped) - set(usual)), summary)


def first_few_names(names: list[str]) -> str:
    """The first few names for a sentence, and how many more there are."""
    return short_listing(names, _NAMES_IN_A_SENTENCE)


def _when_it_failed(steps_done: int, steps: int, activity: str | None) -> str:
    if activity:
        return f"while {activity}, after step {steps_done}" if steps_done else f"while {activity}"
    if steps_done == steps:
        return "after the last step"
    return f"at step {steps_done + 1}" if steps_done else "before the first step ended"
