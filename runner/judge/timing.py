"""Whether a candidate is slower, or needs more memory, by the timed runs of one cell."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from runner.formatting import count, size
from runner.judge import cost_figures, findings, ratios, timed_runs
from runner.judge.findings import Subject
from runner.judge.verdict import Finding, Ratio
from runner.plan.cells import Cell
from runner.store.attempt import Attempt, Evidence

_MEAN = "The mean step time"
THRESHOLDS = {"step_time": 0.05, "bandwidth": 0.05, "memory": 0.10}
# Below this, a change of the peak is the allocator's rounding, whatever share of a tiny model it is.
_LEAST_PEAK = {"peak_device_bytes": 2**24, "peak_host_bytes": 2**28}


@dataclass(frozen=True)
class TimingResult:
    ratios: list[Ratio] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    gap: str = ""
    pairs_wanted: int = 0
    sometimes: bool = False  # what was found showed in some runs only


def _typical(values: list[float]) -> float:
    """The mean of the middle half, which is as deaf to a burst of load as the median, and steadier."""
    quarter = len(values) // 4
    return statistics.fmean(sorted(values)[quarter : len(values) - quarter])


@dataclass(frozen=True)
class _Quantity:
    signal: str
    measure: str
    title: str
    summarise: Callable[[list[float]], float] = _typical
    floor: float = 0.0

    def of(self, attempt: Attempt) -> float | None:
        values = list(attempt.series(self.measure).values())
        return max(self.floor, self.summarise(values)) if values else None


@dataclass(frozen=True)
class TimingJudge:
    evidence: Evidence
    comparisons: int  # of cells in the run, over all candidates
    budget: int | None
    bands: Mapping[str, float]

    def alone(self, cell: Cell) -> TimingResult:
        runs = timed_runs.every(self.evidence, "baseline", cell.id)
        if failed := _failure(cell, runs):
            return TimingResult(findings=[failed], sometimes=any(run.status == "ok" for run in runs))
        done = len({run.task for run in runs if run.status == "ok"})
        return TimingResult(
            gap="" if done else "It has not been timed.", pairs_wanted=timed_runs.ALONE * (done < timed_runs.ALONE)
        )

    def against_the_baseline(self, cell: Cell, stack: str) -> TimingResult:
        theirs, ours = (timed_runs.every(self.evidence, name, cell.id) for name in ("baseline", stack))
        pairs = list(timed_runs.pairs(self.evidence, stack, cell.id).values())
        if not _failure(cell, theirs) and (failed := _failure(cell, ours)):
            gap = "It was not timed, since its timed runs fail."
            return TimingResult(findings=[failed], gap=gap, sometimes=any(run.status == "ok" for run in ours))
        broken = next((run for run in (*ours, *theirs) if run.status not in ("ok", "lost", "unusable")), None)
        if broken and (not pairs or _failure(cell, ours)):
            return TimingResult(
                gap=f"It cannot be timed, since {broken.folder} ended as {broken.status}: {broken.summary}."
            )
        lengths = [one.seconds + other.seconds for one, other in pairs[: ratios.FIRST_LOOK]]
        budget = self.budget or ratios.default_budget(statistics.median(lengths or [0]))
        look = ratios.next_look(len(pairs), budget) * (len(pairs) < budget)
        if len(pairs) < min(ratios.FIRST_LOOK, budget):
            return TimingResult(
                gap="Too few of its timed runs have ended in pairs, on the same nodes.", pairs_wanted=look
            )

        quantities = list(_quantities(pairs[0][0]))
        if lacking := [one for one in quantities if not all(one.of(run) for pair in pairs for run in pair)]:
            return TimingResult(gap=f"{lacking[0].title} was not recorded in every timed run.")
        if all(one.signal == "memory" for one in quantities):
            return TimingResult(gap="No timed step applied an update. Raise timing.warm_up.")
        representative = [one for one in quantities if any(one.of(run) != one.floor for pair in pairs for run in pair)]
        found = [self._ratio(one, pairs, len(quantities)) for one in representative]
        subject = Subject(pairs[0][1], cell, "the baseline")
        worse = {ratio.measure: _finding(subject, ratio) for ratio in reversed(found) if ratio.answer == "worse"}
        if unsure := [ratio for ratio in found if _is_open(ratio)]:
            return TimingResult(
                found, list(worse.values()), _too_noisy(unsure[0]), max(_enough(one, budget) for one in unsure)
            )
        return TimingResult(found, list(worse.values()))

    def _ratio(self, quantity: _Quantity, pairs: list[tuple[Attempt, Attempt]], quantities: int) -> Ratio:
        values = [(quantity.of(theirs) or 0.0, quantity.of(ours) or 0.0) for theirs, ours in pairs]
        ratio, low, high = ratios.interval(
            values, self.comparisons * (quantities if quantity.signal == "bandwidth" else 1)
        )
        threshold = self.bands.get(quantity.signal, THRESHOLDS[quantity.signal])
        named = {"signal": quantity.signal, "measure": quantity.measure, "title": quantity.title}
        answer = ratios.answer(ratio, low, high, threshold)
        return Ratio(**named, pairs=len(pairs), ratio=ratio, low=low, high=high, threshold=threshold, answer=answer)


def _enough(ratio: Ratio, budget: int) -> int:
    """The first later look that has a fair chance to decide, since each look costs a start of both stacks."""
    look = ratios.next_look(ratio.pairs, budget)
    if ratios.needs_more_than(look, ratio.pairs, ratio.ratio, ratio.high, ratio.threshold):
        look = ratios.next_look(look, budget)
    return look * (ratio.pairs < budget)


def _quantities(attempt: Attempt) -> Iterator[_Quantity]:
    if "step_time" in attempt.traces:
        yield _Quantity("step_time", "step_time", "Step time")
        yield _Quantity("step_time", "step_time", _MEAN, statistics.fmean)  # which a stall every few steps moves
    for measure, (collective, message) in cost_figures.collective_times(attempt).items():
        yield _Quantity("bandwidth", measure, f"The time of {collective} on {size(message)}")
    for measure, floor in _LEAST_PEAK.items():
        if measure in attempt.traces and "step_time" in attempt.traces:
            yield _Quantity("memory", measure, f"Peak {measure.split('_')[1]} memory", floor=floor)


def _is_open(ratio: Ratio) -> bool:
    """The mean is much the noisier, so it holds a verdict up only while it looks worse."""
    return ratio.answer == "too noisy" and (ratio.title != _MEAN or ratio.ratio > 1 + ratio.threshold)


def _too_noisy(ratio: Ratio) -> str:
    return (
        f"Too noisy to tell. {ratio.title} is {ratio} the baseline's after {count(ratio.pairs, 'pair')} of runs, which "
        f"could show a change of {ratio.visible:.0%} or more. Raise timing.repeats, or use quieter nodes."
    )


def _finding(subject: Subject, ratio: Ratio) -> Finding:
    summary = (
        f"{ratio.title} is {ratio.ratio:.2f}x the baseline's ({ratio.low:.2f} to {ratio.high:.2f}), over "
        f"{count(ratio.pairs, 'pair')} of runs in turn on the same nodes."
    )
    step = subject.attempt.traces[ratio.measure].steps[0]
    return subject.finding(ratio.signal, ratio.measure, step, summary, factor=ratio.ratio)


def _failure(cell: Cell, runs: list[Attempt]) -> Finding | None:
    if failed := next((run for run in runs if run.status in ("crash", "hang")), None):
        finding = findings.of_failure(Subject(failed, cell, "the baseline"), 1)
        told = finding.summary.replace(" before the first step ended", "", 1)
        return finding.model_copy(update={"summary": f"In a timed run, without deterministic mode: {told}"})
    return None
