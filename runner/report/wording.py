"""The phrases that every form of the report shares."""

from __future__ import annotations

import math
import typing
from collections import Counter
from dataclasses import dataclass

from runner.formatting import count, listing, strip_control_codes
from runner.judge.verdict import BLOCKING, CellVerdict, Explanation, Finding, Group, Outcome, Verdict
from runner.plan.axes import value_of
from runner.store.manifest import Manifest, Stack

OUTCOMES: tuple[Outcome, ...] = typing.get_args(Outcome)  # the worst first
_TRACEBACK_LINES = 40
_SEPARATE_FAULTS = ("step_time", "memory")  # signals that wrong arithmetic does not explain


@dataclass(frozen=True)
class GroupSummary:
    """A group of cells that went wrong in the same way, described through its cheapest cell."""

    group: Group
    example: CellVerdict

    @property
    def blocks(self) -> bool:
        """Whether the group keeps its candidate from qualifying."""
        return self.group.outcome in BLOCKING

    @property
    def short_text(self) -> str:
        """One sentence: the known issue's title if there is one, or else the main finding."""
        lead = self.example.lead
        if lead is None:
            return self.example.reason
        if lead.explanations:
            return f"{lead.explanations[0].title.rstrip('.')}."
        return lead.summary

    @property
    def diagnosis(self) -> list[str]:
        """Its cause and where it first goes wrong, as far as those are known."""
        return diagnosis(self.example)

    @property
    def sentences(self) -> list[str]:
        """The full description: the diagnosis, the main finding, the other signals that are off, and known issues."""
        sentences = list(self.diagnosis)
        if self.example.reason:
            sentences.append(self.example.reason)
        lead = self.example.lead
        if lead:
            sentences.append(f"On the {lead.stack}: {lead.summary}" if len(self.example.stacks) > 1 else lead.summary)
            others = self._other_findings(lead)
            sentences += [finding.summary for finding in others if finding.signal in _SEPARATE_FAULTS]
            if signals := [finding.signal for finding in others if finding.signal not in _SEPARATE_FAULTS]:
                sentences.append(f"Also off: {listing(signals)}.")
            sentences += [issue_with_label(explanation) for explanation in lead.explanations]
        if self.example.confirmed:
            sentences.append("It went wrong again in fresh processes.")
        return sentences

    def _other_findings(self, lead: Finding) -> list[Finding]:
        """The first on each other signal."""
        by_signal: dict[str, Finding] = {}
        for finding in self.example.findings:
            if finding.stack == lead.stack and finding.blocks == lead.blocks and finding.signal != lead.signal:
                by_signal.setdefault(finding.signal, finding)
        return list(by_signal.values())


def group_summaries(verdict: Verdict, candidate: Stack) -> list[GroupSummary]:
    """Lists one candidate's groups, the worst first."""
    groups = [group for group in verdict.groups if group.candidate == candidate.label]
    return [GroupSummary(group, verdict.cell(group.candidate, group.cells[0])) for group in groups]


def diagnosis(cell: CellVerdict) -> list[str]:
    """A sentence on the cell's cause, on where it first goes wrong, and on what got slower, where those are known."""
    lead = cell.lead
    slowdowns = [finding.slower_in for finding in cell.findings if finding.slower_in]
    return [*(found.summary for found in (lead.cause, lead.location) if found), *slowdowns] if lead else []


def headline_finding(verdict: Verdict, candidate: Stack) -> str:
    """The cause or the location of the worst group that has one. Empty if none has."""
    return next((summary.diagnosis[0] for summary in group_summaries(verdict, candidate) if summary.diagnosis), "")


def cells_of(verdict: Verdict, candidate: Stack) -> list[CellVerdict]:
    """Lists the verdicts on one candidate's cells."""
    return [cell for cell in verdict.cells if cell.candidate == candidate.label]


def varied_axes(cells: list[CellVerdict]) -> list[str]:
    """Lists the axes that have more than one value among the cells."""
    if not cells:
        return []
    names = dict.fromkeys(name for cell in cells for name in cell.axes)
    return [name for name in names if len({value_of(cell.axes, name) for cell in cells}) > 1]


def worst_first(cells: list[CellVerdict]) -> list[CellVerdict]:
    """Sorts cells by their outcome."""
    return sorted(cells, key=lambda cell: OUTCOMES.index(cell.outcome))


def rows_by_cell(manifest: Manifest, verdict: Verdict) -> list[tuple[CellVerdict, ...]]:
    """A row for each cell, the worst first, with a column for each candidate."""
    rows = zip(*(cells_of(verdict, candidate) for candidate in manifest.candidates), strict=True)
    return sorted(rows, key=lambda row: min(OUTCOMES.index(cell.outcome) for cell in row))


def libraries(verdict: Verdict, stack: Stack) -> dict[str, str]:
    """Returns the versions of the native libraries that a stack's cells loaded, such as NCCL, and of the driver."""
    if stack.name == "baseline":
        per_cell = [cell.stacks["baseline"].costs.libraries for cell in verdict.cells]
    else:
        per_cell = [cell.stacks["candidate"].costs.libraries for cell in cells_of(verdict, stack)]
    most_complete = max(per_cell, key=len, default={})
    return {name: listing(sorted({loaded[name] for loaded in per_cell if name in loaded})) for name in most_complete}


def left_out(verdict: Verdict) -> list[str]:
    """Gives a sentence for each combination that the plan left out."""
    return [f"Left out {skip.id}: {skip.reason}" for skip in verdict.skipped]


def answer(verdict: Verdict, candidate: Stack | None = None) -> str:
    """Gives QUALIFIED, NOT QUALIFIED or UNDECIDED, for a candidate or for the whole run."""
    qualified = verdict.qualifies(candidate.label) if candidate else verdict.qualified
    return {True: "QUALIFIED", False: "NOT QUALIFIED", None: "UNDECIDED"}[qualified]


def title(manifest: Manifest, verdict: Verdict) -> str:
    """The answer for the whole run. Where only some candidates qualify, it says how many."""
    qualified = sum(bool(verdict.qualifies(candidate.label)) for candidate in manifest.candidates)
    if verdict.unfinished:
        return f"{answer(verdict).capitalize()} so far"
    if 0 < qualified < len(manifest.candidates):
        return f"{qualified} of {len(manifest.candidates)} candidates {'qualifies' if qualified == 1 else 'qualify'}"
    return answer(verdict).capitalize()


def newest_qualified(verdict: Verdict) -> str:
    """A sentence, or nothing where there is no such candidate."""
    return f"The newest that qualifies is {verdict.newest_qualified}." if verdict.newest_qualified else ""


def reservations(verdict: Verdict, candidate: Stack | None = None) -> str:
    """Gives the clause for a headline above cells that fail without blocking. It is empty or begins with a comma."""
    cells = cells_of(verdict, candidate) if candidate else verdict.cells
    outcomes = Counter(cell.outcome for cell in cells)
    waived_gaps = [gap for gap in verdict.untested if gap.waiver]
    if candidate:
        waived_gaps = [gap for gap in waived_gaps if gap.candidate == candidate.label]
    clauses = []
    if outcomes["preexisting"]:
        clauses.append(f"faults that both stacks have in {outcomes['preexisting']} of {count(len(cells), 'cell')}")
    if outcomes["known"]:
        clauses.append(f"waived faults in {outcomes['known']} of {count(len(cells), 'cell')}")
    if waived_gaps:
        clauses.append(f"{count(len(waived_gaps), 'waived gap')} in what was tested")
    return f", with {listing(clauses)}" if clauses else ""


def subject(manifest: Manifest, candidate: Stack) -> str:
    """Says what was tested, such as `deepspeed 0.18.2 -> 0.18.3`."""
    if candidate is manifest.baseline:
        pinned = ", ".join(f"{name} {candidate.describe(name)}" for name in candidate.pinned)
        return f"{pinned}, checked on its own"
    differences = manifest.baseline.differences(candidate)
    if not differences:
        return " -> ".join(manifest.compared) if manifest.compared else "the baseline against itself"

    named_by_user = {*manifest.baseline.pinned, *candidate.pinned, "ds_config"}
    shown = [name for name in differences if name in named_by_user or name.startswith("$")]
    if not shown:
        shown = list(differences)[:3]
    parts = []
    for name in shown:
        before, after = differences[name]
        parts.append(f"{name} {before or 'absent'} -> {after or 'absent'}")
    if len(differences) > len(shown):
        parts.append(count(len(differences) - len(shown), "other change"))
    return ", ".join(parts)


def how_it_ran(manifest: Manifest) -> str:
    """Says when the run started, and with which main settings."""
    plan = manifest.plan
    if manifest.compared:
        return f"Compared {manifest.started}: {listing(manifest.compared)}. Nothing was run."
    began = f"Started {manifest.started}"
    if manifest.sweep:
        began += f", sweep {manifest.sweep}"
    ranks = f"{plan.procs_per_node} ranks a node on {plan.device}"
    if plan.command:
        return f"{began}: {ranks}, and once a {plan.command.per} the command {plan.command.run}"
    steps = f"{plan.steps} steps of length {plan.seq_len}"
    return f"{began}: {steps}, seed {plan.seed}, {ranks}, isolation {manifest.isolation}."


def tally(cells: list[CellVerdict]) -> str:
    """Counts the cells by outcome, such as `4 cells: 2 regression, 2 pass`."""
    counts = Counter(cell.outcome for cell in cells)
    parts = [f"{counts[outcome]} {outcome}" for outcome in OUTCOMES if counts[outcome]]
    return f"{count(len(cells), 'cell')}: {', '.join(parts)}"


def issue_with_label(explanation: Explanation) -> str:
    """Describes what explains a finding, and says whether it is a waiver or a known issue."""
    label = "Waived" if explanation.waiver else "Known issue"
    return f"{label}: {describe_issue(explanation)}"


def describe_issue(explanation: Explanation) -> str:
    """Gives an issue's title, the release that fixes it, and its link."""
    fixed = f" Fixed in {explanation.fixed_in}." if explanation.fixed_in else ""
    return f"{explanation.title.rstrip('.')}.{fixed} {explanation.link or ''}".rstrip()


def caveats(verdict: Verdict) -> list[str]:
    """Lists what limits the whole verdict: bands that were set by hand, stale waivers, and the cells' notes."""
    sentences = []
    for signal, width in verdict.bands.items():
        sentences.append(f"The band on {signal} was set by hand, to {width:g} relative.")
    sentences += [f"Stale waiver: {waiver}" for waiver in verdict.stale_waivers]
    note_counts = Counter(note for cell in verdict.cells for note in cell.notes)
    sentences += [f"{note} ({count(cells, 'cell')})" for note, cells in note_counts.most_common()]
    return sentences


def unfinished_notice(verdict: Verdict) -> str:
    """Says why an unfinished run is so, and how to resume it."""
    return f"This run is unfinished: {verdict.unfinished} The same command carries it on."


def shorten_traceback(traceback: str) -> str:
    """Keeps the start and the end of a long traceback, and removes a terminal's colours."""
    lines = strip_control_codes(traceback).strip().splitlines()
    if len(lines) > _TRACEBACK_LINES:
        lines = [*lines[:10], "  ...", *lines[10 - _TRACEBACK_LINES :]]
    return "\n".join(line[:500] for line in lines)


def figure(value: float | None, format_spec: str) -> str:
    """Formats a number for a table, with `-` for a missing one."""
    if value is None:
        return "-"
    if math.isnan(value):
        return "NaN"
    return format(value, format_spec)
