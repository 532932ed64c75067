"""Gathers the cells that go wrong alike, and finds the simplest condition on the axes that sets them apart."""

from __future__ import annotations

import itertools
import typing
from collections import defaultdict
from collections.abc import Mapping

from runner.judge.verdict import CellVerdict, Group, Outcome
from runner.plan import conditions
from runner.plan.axes import Axes
from runner.plan.cells import Cell
from runner.plan.conditions import Clause, Condition

_MOST_CLAUSES = 4
_NO_EVIDENCE = ("skipped", "incomplete")


def gather(verdicts: list[CellVerdict], cells: Mapping[str, Cell]) -> list[Group]:
    alike = defaultdict(list)
    for verdict in verdicts:
        if verdict.outcome != "pass":
            alike[verdict.candidate, verdict.outcome, _symptom(verdict)].append(verdict)
    groups = []
    for (candidate, outcome, _), members in alike.items():
        ids = {member.id for member in members}
        others = [one for one in verdicts if one.candidate == candidate and one.id not in ids]
        cheapest_first = sorted((member.id for member in members), key=lambda name: _cost(cells[name]))
        groups.append(
            Group(candidate=candidate, outcome=outcome, cells=cheapest_first, condition=_say(members, others))
        )
    return sorted(groups, key=lambda group: (typing.get_args(Outcome).index(group.outcome), -len(group.cells)))


def separate(inside: list[Axes], outside: list[Axes]) -> Condition:
    """The fewest clauses that hold for all inside and rule out as many outside as any could."""
    clauses = [clause for name in inside[0] if (clause := _clause(name, inside, outside))]
    rules_out = {clause: {at for at, axes in enumerate(outside) if not clause.holds(axes)} for clause in clauses}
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
    ours = sorted({axes[name] for axes in inside}, key=str)
    rest = sorted({axes[name] for axes in outside} - set(ours), key=str)
    if not rest:
        return None
    if all(isinstance(value, int) for value in (*ours, *rest)):
        numbers, others = [int(value) for value in ours], [int(value) for value in rest]
        a_switch = max(others) == 1 and name != "zero_stage"  # hpz, nodes and grad_accum are off at 1
        if min(numbers) > max(others) and (len(ours) > 1 or a_switch):
            return Clause(name, ">", (max(others),))
        if max(numbers) < min(others) and len(ours) > 1:
            return Clause(name, "<", (min(others),))
    return Clause(name, "!=", tuple(rest)) if len(rest) < len(ours) else Clause(name, "=", tuple(ours))


def _say(members: list[CellVerdict], others: list[CellVerdict]) -> str:
    outcome = members[0].outcome
    if outcome not in _NO_EVIDENCE:
        others = [one for one in others if one.outcome not in _NO_EVIDENCE]
    # A cell that fails in another way might have failed in this way too, so only sound ones must be ruled out.
    sound = [one for one in others if not one.findings] or others
    condition = separate([member.axes for member in members], [one.axes for one in sound])
    rest = [one for one in others if not conditions.holds(condition, one.axes)]
    verb = {"fixed": "the baseline fails", "skipped": "skipped", "incomplete": "undecided"}.get(outcome, "fails")
    count = f"{len(members)} of {len(members) + len(others) - len(rest)}"
    if not condition:
        return f"{verb} in {count} cells" + (", and no axis sets them apart" if others else "")
    passing = sum(one.outcome == "pass" for one in rest)
    if passing == len(rest):
        others_do = f"the other {passing} pass" if passing > 1 else "the other one passes"
    else:
        others_do = f"{passing} of the other {len(rest)} pass"
    return f"{verb} when {' and '.join(map(str, condition))}: {count}; {others_do}"


def _symptom(verdict: CellVerdict) -> tuple[object, ...]:
    lead = verdict.lead
    if lead is None:
        return (verdict.reason.partition(".")[0] if verdict.timing_gap else verdict.reason,)  # without its figures
    # Whether a deviation reads as a drift or an offset varies from cell to cell under one fault.
    shape = lead.shape if lead.shape in ("nan", "factor", "frozen") else None
    return lead.stack, lead.of_reference, lead.signal, shape, lead.signature, verdict.reason


def _cost(cell: Cell) -> tuple[int, int, int]:
    return cell.ranks, cell.global_batch // cell.micro_batch, int(cell.axes["zero_stage"])
