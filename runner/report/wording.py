"""The phrases that every form of the report shares."""

from __future__ import annotations

import math
import typing
from collections import Counter
from dataclasses import dataclass

from runner.formatting import count, listing, plain
from runner.judge.verdict import BLOCKING, CellVerdict, Explanation, Group, Outcome, Verdict
from runner.store.manifest import Manifest, Stack

OUTCOMES: tuple[Outcome, ...] = typing.get_args(Outcome)  # the worst first
_TRACEBACK_LINES = 40


@dataclass(frozen=True)
class Story:
    """One group of cells, told through its cheapest."""

    group: Group
    example: CellVerdict

    @property
    def blocks(self) -> bool:
        return self.group.outcome in BLOCKING

    @property
    def in_brief(self) -> str:
        lead = self.example.lead
        if lead is None:
            return self.example.reason
        return f"{lead.explanations[0].title.rstrip('.')}." if lead.explanations else lead.summary

    @property
    def sentences(self) -> list[str]:
        lead = self.example.lead
        said = [self.example.reason] * bool(self.example.reason)
        if lead:
            said.append(f"On the {lead.stack}: {lead.summary}" if len(self.example.stacks) > 1 else lead.summary)
            alike = [one for one in self.example.findings if (one.stack, one.blocks) == (lead.stack, lead.blocks)]
            if others := [signal for signal in dict.fromkeys(one.signal for one in alike) if signal != lead.signal]:
                said.append(f"Also off: {listing(others)}.")
            said += [explained(explanation) for explanation in lead.explanations]
        if self.example.confirmed:
            said.append("It went wrong again from a cold start.")
        return said


def stories(verdict: Verdict, candidate: Stack) -> list[Story]:
    groups = [group for group in verdict.groups if group.candidate == candidate.label]
    return [Story(group, verdict.cell(group.candidate, group.cells[0])) for group in groups]


def cells_of(verdict: Verdict, candidate: Stack) -> list[CellVerdict]:
    return [cell for cell in verdict.cells if cell.candidate == candidate.label]


def varied(cells: list[CellVerdict]) -> list[str]:
    return [name for name in cells[0].axes if len({cell.axes[name] for cell in cells}) > 1] if cells else []


def worst_first(cells: list[CellVerdict]) -> list[CellVerdict]:
    return sorted(cells, key=lambda cell: OUTCOMES.index(cell.outcome))


def across_candidates(manifest: Manifest, verdict: Verdict) -> list[tuple[CellVerdict, ...]]:
    """A row for each cell, the worst first, with a column for each candidate."""
    rows = zip(*(cells_of(verdict, candidate) for candidate in manifest.candidates), strict=True)
    return sorted(rows, key=lambda row: min(OUTCOMES.index(cell.outcome) for cell in row))


def libraries(verdict: Verdict, stack: Stack) -> dict[str, str]:
    """Those that its cells loaded, such as NCCL, and the driver."""
    side = "baseline" if stack.name == "baseline" else "candidate"
    own = [
        cell.stacks[side].costs.libraries
        for cell in verdict.cells
        if side == "baseline" or cell.candidate == stack.label
    ]
    return {name: listing(sorted({one[name] for one in own if name in one})) for name in max(own, key=len, default={})}


def left_out(verdict: Verdict) -> list[str]:
    return [f"Left out {skip.id}: {skip.reason}" for skip in verdict.skipped]


def answer(verdict: Verdict, candidate: Stack | None = None) -> str:
    """Of one candidate, or of the whole run."""
    qualified = verdict.qualifies(candidate.label) if candidate else verdict.qualified
    return {True: "QUALIFIED", False: "NOT QUALIFIED", None: "UNDECIDED"}[qualified]


def reservations(verdict: Verdict, candidate: Stack | None = None) -> str:
    """What a headline must add, so that it does not stand bare above cells that fail. It begins with a comma."""
    cells = cells_of(verdict, candidate) if candidate else verdict.cells
    outcomes = Counter(cell.outcome for cell in cells)
    waived_gaps = [
        gap for gap in verdict.untested if gap.waiver and (not candidate or gap.candidate == candidate.label)
    ]
    said = []
    if outcomes["preexisting"]:
        said.append(f"faults that both stacks have in {outcomes['preexisting']} of {count(len(cells), 'cell')}")
    if outcomes["known"]:
        said.append(f"waived faults in {outcomes['known']} of {count(len(cells), 'cell')}")
    if waived_gaps:
        said.append(f"{count(len(waived_gaps), 'waived gap')} in what was tested")
    return f", with {listing(said)}" if said else ""


def subject(manifest: Manifest, candidate: Stack) -> str:
    if candidate is manifest.baseline:
        pinned = ", ".join(f"{name} {candidate.describe(name)}" for name in candidate.pinned)
        return f"{pinned}, checked on its own"
    differences = manifest.baseline.differences(candidate)
    named = {*manifest.baseline.pinned, *candidate.pinned, "ds_config"}
    leading = [name for name in differences if name in named or name.startswith("$")] or list(differences)[:3]
    told = [f"{name} {differences[name][0] or 'absent'} -> {differences[name][1] or 'absent'}" for name in leading]
    if others := len(differences) - len(leading):
        told.append(f"{count(others, 'other change')}")
    return ", ".join(told) or " -> ".join(manifest.compared) or "the baseline against itself"


def how_it_ran(manifest: Manifest) -> str:
    plan = manifest.plan
    if manifest.compared:
        return f"Compared {manifest.started}: {listing(manifest.compared)}. Nothing was run."
    began = f"Started {manifest.started}{f', sweep {manifest.sweep}' if manifest.sweep else ''}"
    ranks = f"{plan.procs_per_node} ranks a node on {plan.device}"
    if plan.command:
        return f"{began}: {ranks}, and once a {plan.command.per} the command {plan.command.run}"
    steps = f"{plan.steps} steps of length {plan.seq_len}"
    return f"{began}: {steps}, seed {plan.seed}, {ranks}, isolation {manifest.isolation}."


def tally(cells: list[CellVerdict]) -> str:
    counts = Counter(cell.outcome for cell in cells)
    parts = [f"{counts[outcome]} {outcome}" for outcome in OUTCOMES if counts[outcome]]
    return f"{count(len(cells), 'cell')}: {', '.join(parts)}"


def explained(explanation: Explanation) -> str:
    return f"{'Waived' if explanation.waiver else 'Known issue'}: {described(explanation)}"


def described(explanation: Explanation) -> str:
    fixed = f" Fixed in {explanation.fixed_in}." if explanation.fixed_in else ""
    return f"{explanation.title.rstrip('.')}.{fixed} {explanation.link or ''}".rstrip()


def caveats(verdict: Verdict) -> list[str]:
    """What bears on the whole verdict."""
    said = [f"The band on {signal} was set by hand, to {width:g} relative." for signal, width in verdict.bands.items()]
    said += [f"Stale waiver: {waiver}" for waiver in verdict.stale_waivers]
    noted = Counter(note for cell in verdict.cells for note in cell.notes)
    return said + [f"{note} ({count(times, 'cell')})" for note, times in noted.items()]


def unfinished(verdict: Verdict) -> str:
    return verdict.unfinished and f"This run is unfinished: {verdict.unfinished} The same command carries it on."


def abridged(traceback: str) -> str:
    """Its start and its end, without a terminal's colours."""
    lines = plain(traceback).strip().splitlines()
    if len(lines) > _TRACEBACK_LINES:
        lines = [*lines[:10], "  ...", *lines[10 - _TRACEBACK_LINES :]]
    return "\n".join(line[:500] for line in lines)


def figure(value: float | None, form: str) -> str:
    return "-" if value is None else "NaN" if math.isnan(value) else format(value, form)
