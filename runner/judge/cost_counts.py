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


def compare(subject: Subject, baseline: Attempt, bands: Mapping[str, float]) -> list[Finding]:
    """Findings for more collectives than the baseline's, a leak, or a fall back to sockets."""
    allowed = 1 + bands.get("collectives", _MORE_COLLECTIVES)
    return [*_collectives(subject, baseline, allowed), *_leaks(subject, baseline), *_transport(subject, baseline)]


def is_more_calls(calls: float, usual: float, allowed: float = 1 + _MORE_COLLECTIVES) -> bool:
    """Whether that many collectives in a step are clearly more than the usual number."""
    return calls > max(allowed * usual, usual + _A_FEW_CALLS)


def only_the_baseline_has(candidate: Attempt, baseline: Attempt) -> list[str]:
    """The costs that cannot be compared, since the candidate did not record them."""
    lost = [name for name in _COMPARED if name in baseline.traces and name not in candidate.traces]
    if cost_figures.transports(baseline) and not cost_figures.transports(candidate):
        lost.append("the transport")
    return lost


def notes(attempt: Attempt, baseline: Attempt | None) -> Iterator[str]:
    """Notes on the costs that could not be judged, or that both stacks have."""
    for place in ("device", "host"):
        measure = f"{place}_growth"
        if all((cost_figures.growth(run, measure) or 0) > LEAK_BYTES for run in (attempt, baseline) if run):
            also = ", on the baseline too" if baseline else ""
            yield f"Its {place} memory grows at every step{also}."
    if baseline and baseline.rank_facts and "collectives" not in baseline.traces:
        yield "Collectives were not compared, since the baseline's could not be counted."
    if "collectives" in attempt.traces and cost_figures.growth(attempt, "host_growth") is None:
        steps = cost_figures.GROWTH_STEPS
        yield f"Growth of host memory was not checked. That needs glibc 2.33, and steps={steps} or more."


def _collectives(subject: Subject, baseline: Attempt, allowed: float) -> Iterator[Finding]:
    def both(measure: str) -> tuple[float, float]:
        return cost_figures.per_step(subject.attempt, measure) or 0.0, cost_figures.per_step(baseline, measure) or 0.0

    if "collectives" not in baseline.traces:
        return
    calls, usual_calls = both("collectives")
    sent, usually_sent = both("collective_bytes")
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


def _leaks(subject: Subject, baseline: Attempt) -> Iterator[Finding]:
    for place in ("device", "host"):
        measure = f"{place}_growth"
        growth = cost_figures.growth(subject.attempt, measure)
        usual_growth = cost_figures.growth(baseline, measure)
        if growth is not None and usual_growth is None and growth > _SURELY_A_LEAK:
            summary = f"Its {place} memory grows by {size(growth)} at each step. The baseline's could not be measured."
            yield subject.finding("memory", measure, cost_figures.GROWTH_FROM, summary, observed=growth)
        elif growth is not None and usual_growth is not None and growth > LEAK_BYTES + 2 * max(usual_growth, 0):
            summary = (
                f"Its {place} memory grows by {size(growth)} at each step, where the baseline's grows by "
                f"{size(max(usual_growth, 0))}."
            )
            yield subject.finding(
                "memory", measure, cost_figures.GROWTH_FROM, summary, observed=growth, expected=usual_growth
            )


def _transport(subject: Subject, baseline: Attempt) -> Iterator[Finding]:
    transports = cost_figures.transports(subject.attempt)
    usual = cost_figures.transports(baseline)
    if subject.cell.nodes > 1 and _SOCKETS in transports and usual and _SOCKETS not in usual:
        summary = f"NCCL falls back to sockets between the nodes, where the baseline uses {' and '.join(usual)}."
        yield subject.finding("transport", "transport", 1, summary)
