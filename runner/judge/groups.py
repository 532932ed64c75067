"""Gathers the cells that go wrong alike, and finds the simplest condition on the axes that sets them apart."""

from __future__ import annotations

import itertools
import typing
from collections import defaultdict
from collections.abc import Mapping

from runner.judge import timed_runs
from runner.judge.verdict import CellVerdict, Group, Outcome
from runner.plan import conditions
from runner.plan.axes import Axes, value_of
from runner.plan.cells import Cell
from runner.plan.conditions import Clause, Condition

_MOST_CLAUSES = 4
_NO_EVIDENCE = ("skipped", "incomplete")
_PREDICATES = {
    "fixed": ("fails on the baseline", "fail on the baseline"),
    "skipped": ("is skipped", "are skipped"),
    "incomplete": ("is undecided", "are undecided"),
}


def gather(verdicts: list[CellVerdict], cells: Mapping[str, Cell]) -> list[Group]:
    """The groups of the cells that did not pass, the worst outcome first."""
    alike = defaultdict(list)
    for verdict in verdicts:
        if verdict.outcome != "pass":
            alike[verdict.candidate, verdict.outcome, _symptom(verdict)].append(verdict)
    groups = []
    for (candidate, outcome, _), members in alike.items():
        ids = {member.id for member in members}
        others = [verdict for verdict in verdicts if verdict.candidate == candidate and verdict.id not in ids]
        cheapest_first = [member.id for member in sorted(members, key=lambda member: _cost(member, cells[member.id]))]
        groups.append(
            Group(candidate=candidate, outcome=outcome, cells=cheapest_first, condition=_describe(members, others))
        )
    return sorted(groups, key=lambda group: (typing.get_args(Outcome).index(group.outcome), -len(group.cells)))


def separate(inside: list[Axes], outside: list[Axes]) -> Condition:
    """The fewest clauses that hold for all inside and rule out as many outside as any could."""
    # An option counts only if every cell inside sets it. That none sets it says too little.
    names = [name for name in inside[0] if all(name in axes for axes in inside)]
    clauses = [clause for name in names if (clause := _clause(name, inside, outside))]
    rules_out = {clause: {index for index, axes in enumerate(outside) if not clause.holds(axes)} for clause in clauses}
    most = len(set[int]().union(*rules_out.values()))
    best: Condition = ()
    for size in range(min(len(clauses), _MOST_CLAUSES) + 1):
        covers = {
            chosen: len(set[int]().union(*(rules_out[clause] for clause in chosen)))
            for chosen in itertools.combinations(clauses, size)
        }
        best = max(covers, key=lambda chosen: (covers[chosen], -sum(map(_awkwardness, chosen))))
        if covers[best] == most:
            break
    return best


def _awkwardness(clause: Clause) -> int:
    return 2 * len(clause.values) + (clause.relation == "!=")


def _clause(name: str, inside: list[Axes], outside: list[Axes]) -> Clause | None:
    values = sorted({value_of(axes, name) for axes in inside}, key=str)
    rest = sorted({value_of(axes, name) for axes in outside} - set(values), key=str)
    if not rest:
        return None
    if all(isinstance(value, int) for value in (*values, *rest)):
        numbers = [int(value) for value in values]
        others = [int(value) for value in rest]
        a_switch = max(others) == 1 and name != "zero_stage"  # hpz, nodes and grad_accum are off at 1
        if min(numbers) > max(others) and (len(values) > 1 or a_switch):
            return Clause(name, ">", (max(others),))
        if max(numbers) < min(others) and len(values) > 1:
            return Clause(name, "<", (min(others),))
    return Clause(name, "!=", tuple(rest)) if len(rest) < len(values) else Clause(name, "=", tuple(values))


def _describe(members: list[CellVerdict], others: list[CellVerdict]) -> str:
    """The condition that the group's cells share, and how the cells that do not meet it went."""
    outcome = members[0].outcome
    if outcome not in _NO_EVIDENCE:
        others = [cell for cell in others if cell.outcome not in _NO_EVIDENCE]
    is_of_timing = members[0].lead is not None and timed_runs.is_timed_run(members[0].lead.attempt)
    noun = "cell"
    if is_of_timing and not all(cell.was_timed for cell in others):  # the rest say nothing of what a timed run shows
        others = [cell for cell in others if cell.was_timed]
        noun = "timed cell"
    # A cell that fails in another way might have failed in this way too, so only sound ones must be ruled out.
    sound = [cell for cell in others if not cell.findings] or others
    condition = separate([cell.axes for cell in members], [cell.axes for cell in sound])
    rest = [cell for cell in others if not conditions.holds(condition, cell.axes)]

    subject = _how_many(len(members), len(members) + len(others) - len(rest), noun)
    singular, plural = _PREDICATES.get(outcome, ("fails", "fail"))
    predicate = singular if len(members) == 1 else plural
    if condition:
        return f"{subject} with {' and '.join(map(str, condition))} {predicate}. {_about_the_rest(rest)}"
    if others:
        return f"{subject} {predicate}, and no axis sets {'it' if len(members) == 1 else 'them'} apart."
    return f"{subject} {predicate}."


def _how_many(number: int, total: int, noun: str) -> str:
    if number < total:
        return f"{number} of the {total} {noun}s"
    return {1: f"The one {noun}", 2: f"Both {noun}s"}.get(total, f"All {total} {noun}s")


def _about_the_rest(cells: list[CellVerdict]) -> str:
    passing = sum(cell.outcome == "pass" for cell in cells)
    if len(cells) == 1:
        return "The other one passes." if passing else "The other one does not pass either."
    if passing == len(cells):
        return f"The other {passing} pass."
    return f"{passing} of the other {len(cells)} {'passes' if passing == 1 else 'pass'}."


def _symptom(verdict: CellVerdict) -> tuple[object, ...]:
    lead = verdict.lead
    if lead is None:
        return (verdict.reason.partition(".")[0] if verdict.timing_gap else verdict.reason,)  # without its figures
    # Whether a deviation reads as a drift or an offset varies from cell to cell under one fault.
    shape = lead.shape if lead.shape in ("nan", "factor", "frozen") else None
    known_as = tuple(explanation.title for explanation in lead.explanations)
    return lead.stack, lead.of_reference, lead.signal, shape, lead.signature, known_as, verdict.reason


def _cost(verdict: CellVerdict, cell: Cell) -> tuple[int, int, int, int]:
    """A slowdown costs most in the pairs of runs that it takes to show."""
    pairs = max((ratio.pairs for ratio in verdict.ratios if ratio.answer == "worse"), default=0)
    return pairs, cell.ranks, cell.global_batch // cell.micro_batch, int(cell.axes["zero_stage"])
