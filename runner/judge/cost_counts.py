"""Costs that need no clock and no statistics: collectives, growth of memory, and the transport."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from runner.formatting import size
from runner.judge import cost_figures
from runner.judge.findings import Subject
from runner.judge.verdict import Finding
from runner.store.attempt import Attempt

_MORE_COLLECTIVES = 0.25
_A_FEW_CALLS = 4  # a release may add a check or a statistic to each step, which is much of a tiny model's count
_A_FEW_BYTES = 4096
LEAK_BYTES = 32 * 1024  # a step
_SURELY_A_LEAK = 2**20
_SOCKETS = "Socket"
_COMPARED = ("collectives", "host_growth", "device_growth")


def compare(subject: Subject, theirs: Attempt, bands: Mapping[str, float]) -> list[Finding]:
    allowed = 1 + bands.get("collectives", _MORE_COLLECTIVES)
    return [*_collectives(subject, theirs, allowed), *_leaks(subject, theirs), *_transport(subject, theirs)]


def is_more_calls(calls: float, usual: float, allowed: float = 1 + _MORE_COLLECTIVES) -> bool:
    return calls > max(allowed * usual, usual + _A_FEW_CALLS)


def only_the_baseline_has(ours: Attempt, theirs: Attempt) -> list[str]:
    lost = [name for name in _COMPARED if name in theirs.traces and name not in ours.traces]
    return lost + ["the transport"] * bool(cost_figures.transports(theirs) and not cost_figures.transports(ours))


def remarks(attempt: Attempt, theirs: Attempt | None) -> Iterator[str]:
    for place in ("device", "host"):
        measure = f"{place}_growth"
        if all((cost_figures.growth(one, measure) or 0) > LEAK_BYTES for one in (attempt, theirs) if one):
            yield f"Its {place} memory grows at every step{', on the baseline too' * bool(theirs)}."
    if theirs and theirs.rank_facts and "collectives" not in theirs.traces:
        yield "Collectives were not compared, since the baseline's could not be counted."
    if "collectives" in attempt.traces and cost_figures.growth(attempt, "host_growth") is None:
        steps = cost_figures.GROWTH_STEPS
        yield f"Growth of host memory was not checked. That needs glibc 2.33, and steps={steps} or more."


def _collectives(subject: Subject, theirs: Attempt, allowed: float) -> Iterator[Finding]:
    def both(measure: str) -> tuple[float, float]:
        return cost_figures.per_step(subject.attempt, measure) or 0.0, cost_figures.per_step(theirs, measure) or 0.0

    if "collectives" not in theirs.traces:
        return
    (calls, usual_calls), (sent, usually_sent) = both("collectives"), both("collective_bytes")
    if is_more_calls(calls, usual_calls, allowed):
        kinds = {name: both(name) for name in subject.attempt.traces if name.startswith("collectives.")}
        most = max(kinds, key=lambda name: kinds[name][0] - kinds[name][1])
        summary = (
            f"It makes {calls:,.0f} collective calls a step, where the baseline makes {usual_calls:,.0f}. The largest "
            f"rise is in {most.partition('.')[2]}, from {kinds[most][1]:,.0f} to {kinds[most][0]:,.0f}."
        )
        yield subject.finding("collectives", "collectives", 2, summary, observed=calls, expected=usual_calls)
    if sent > max(allowed * usually_sent, usually_sent + _A_FEW_BYTES):
        summary = f"Its collectives carry {size(sent)} a step, where the baseline's carry {size(usually_sent)}."
        yield subject.finding("collectives", "collective_bytes", 2, summary, observed=sent, expected=usually_sent)


def _leaks(subject: Subject, theirs: Attempt) -> Iterator[Finding]:
    for place in ("device", "host"):
        measure = f"{place}_growth"
        ours, usual = cost_figures.growth(subject.attempt, measure), cost_figures.growth(theirs, measure)
        if ours is not None and usual is None and ours > _SURELY_A_LEAK:
            summary = f"Its {place} memory grows by {size(ours)} at each step. The baseline's could not be measured."
            yield subject.finding("memory", measure, cost_figures.GROWTH_FROM, summary, observed=ours)
        elif ours is not None and usual is not None and ours > LEAK_BYTES + 2 * max(usual, 0):
            summary = (
                f"Its {place} memory grows by {size(ours)} at each step, where the baseline's grows by "
                f"{size(max(usual, 0))}."
            )
            yield subject.finding("memory", measure, cost_figures.GROWTH_FROM, summary, observed=ours, expected=usual)


def _transport(subject: Subject, theirs: Attempt) -> Iterator[Finding]:
    ours, usual = cost_figures.transports(subject.attempt), cost_figures.transports(theirs)
    if subject.cell.nodes > 1 and _SOCKETS in ours and usual and _SOCKETS not in usual:
        summary = f"NCCL falls back to sockets between the nodes, where the baseline uses {' and '.join(usual)}."
        yield subject.finding("transport", "transport", 1, summary)
