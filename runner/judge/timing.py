"""Whether a candidate is slower, or needs more memory, by the timed runs of one cell."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from runner.formatting import count, size
from runner.judge import cost_figures, findings, interleaving, profiles, ratios, timed_runs
from runner.judge.findings import Subject
from runner.judge.references import first_loss_not_finite
from runner.judge.verdict import Finding, Growth, Ratio
from runner.plan.cells import Cell
from runner.store.attempt import Attempt, Evidence
from runner.store.manifest import Manifest

_MEAN = "The mean step time"
_IN_A_TIMED_RUN = "In a timed run, without deterministic mode"
THRESHOLDS = {"step_time": 0.05, "bandwidth": 0.05, "memory": 0.10}
# Below this, a change of the peak is the allocator's rounding, whatever share of a tiny model it is.
_LEAST_PEAK = {"peak_device_bytes": 2**24, "peak_host_bytes": 2**28}
_NOISIEST_SPOT_CHECK = 0.25  # the slowdown that it must at least rule out, in order to pass


@dataclass(frozen=True)
class TimingResult:
    """What one cell's timed runs have shown. `gap` says why they give no answer, if they do not."""

    ratios: list[Ratio] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    gap: str = ""
    pairs_wanted: int = 0
    sometimes: bool = False  # what was found showed in some runs only
    growth: list[Growth] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _typical(values: list[float]) -> float:
    """The mean of the middle half, which a burst of load moves as little as the median, and which is steadier."""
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

    def in_pair(self, baseline: Attempt, candidate: Attempt) -> float:
        """The candidate's over the baseline's. Steps that were taken in turn met the same load, so they are paired."""
        before, after = baseline.series(self.measure), candidate.series(self.measure)
        steps = [step for step in before if before[step] > 0 and after.get(step, 0) > 0]
        if baseline.interleaved and steps and self.summarise is _typical and not self.floor:
            return math.exp(_typical([math.log(after[step] / before[step]) for step in steps]))
        return (self.of(candidate) or 0.0) / (self.of(baseline) or 0.0)


@dataclass(frozen=True)
class TimingJudge:
    """Judges the timed runs of one run. `budget` is the most pairs for one cell, where the user has set it."""

    manifest: Manifest
    evidence: Evidence
    budget: int | None
    bands: Mapping[str, float]

    @functools.cached_property
    def _comparisons(self) -> int:
        """Of timed cells in the run, over all candidates."""
        plan = self.manifest.plan
        return sum(map(plan.is_timed, plan.runnable())) * len(self.manifest.candidates)

    def alone(self, cell: Cell) -> TimingResult:
        """With one stack, the timed runs only have to finish."""
        runs = timed_runs.all_attempts(self.evidence, "baseline", cell.id)
        if failure := _failure(cell, runs):
            return TimingResult(findings=[failure], sometimes=any(map(_trained, runs)))
        done = len({run.task for run in runs if run.status == "ok"})
        wanted = timed_runs.ALONE if done < timed_runs.ALONE else 0
        return TimingResult(gap="" if done else "It has not been timed.", pairs_wanted=wanted)

    def against_the_baseline(self, cell: Cell, stack: str) -> TimingResult:
        """Compares a candidate's timed runs with the baseline's, pair by pair."""
        pairs = list(timed_runs.pairs(self.manifest, self.evidence, stack, cell.id).values())
        if failed := self._failed_runs(cell, stack, has_pairs=bool(pairs)):
            return failed

        seconds = [baseline.seconds + candidate.seconds for baseline, candidate in pairs[: ratios.FIRST_TEST]]
        seconds_a_pair = statistics.median(seconds or [0])
        if pairs and pairs[0][0].interleaved:  # each run's time holds its waits for the other
            seconds_a_pair /= 2
        budget = self.budget or ratios.default_budget(seconds_a_pair)
        if len(pairs) < min(ratios.FIRST_TEST, budget):
            gap = "Too few of its timed runs have ended in pairs, on the same nodes."
            return TimingResult(gap=gap, pairs_wanted=ratios.next_test(len(pairs), budget))
        result = self._compare_pairs(cell, pairs, budget)
        if not self.manifest.plan.times_every_cell:
            result = _as_a_spot_check(result, self.budget or ratios.spot_check_budget(seconds_a_pair))
        result = self._with_profiles(result, cell, pairs)
        return result if pairs[-1][0].interleaved else replace(result, notes=self._notes_on_whole_runs(cell))

    def _notes_on_whole_runs(self, cell: Cell) -> list[str]:
        timed = self.manifest.plan.timed
        memory_is_known = "host_memory_bytes" in self.evidence.stack_facts("baseline")
        why = why_not_interleaved(self.manifest, self.evidence, cell)
        if timed and timed.interleave and memory_is_known and why:
            return [f"The stacks took whole runs in turn, which is noisier than steps in turn, since {why}."]
        return []

    def _with_profiles(self, result: TimingResult, cell: Cell, pairs: list[tuple[Attempt, Attempt]]) -> TimingResult:
        """Adds to a slowdown of the steps where the time went. No outcome depends on that."""
        slowdown = next((finding for finding in result.findings if finding.measure == "step_time"), None)
        if slowdown is None or slowdown.factor is None:
            return result
        baseline, candidate = (timed_runs.profiled(self.evidence, run.stack, cell.id) for run in pairs[0])
        grown = []
        if baseline and candidate:
            step_s = statistics.median(pairs[0][0].series("step_time").values())
            grown = profiles.growth(baseline, candidate, (slowdown.factor - 1) * step_s)
        explained = slowdown.model_copy(update={"slower_in": profiles.describe(pairs, grown)})
        found = [explained if finding is slowdown else finding for finding in result.findings]
        return replace(result, findings=found, growth=grown)

    def _failed_runs(self, cell: Cell, stack: str, has_pairs: bool) -> TimingResult | None:
        """The result where failures among the timed runs keep them from being compared."""
        of_baseline = timed_runs.all_attempts(self.evidence, "baseline", cell.id)
        of_candidate = timed_runs.all_attempts(self.evidence, stack, cell.id)
        failure = _failure(cell, of_candidate)
        if failure and not _failure(cell, of_baseline):
            sometimes = any(map(_trained, of_candidate))
            gap = "It was not timed, since its timed runs fail."
            return TimingResult(findings=[failure], gap=gap, sometimes=sometimes)
        broken = [run for run in (*of_candidate, *of_baseline) if run.status not in ("ok", "lost", "unusable")]
        if broken and (failure or not has_pairs):
            run = broken[0]
            return TimingResult(gap=f"It cannot be timed, since {run.folder} ended as {run.status}: {run.summary}.")
        if failure:
            return TimingResult(gap="It cannot be timed, since the loss of a timed run is not finite on either stack.")
        return None

    def _compare_pairs(self, cell: Cell, pairs: list[tuple[Attempt, Attempt]], budget: int) -> TimingResult:
        runs = [run for pair in pairs for run in pair]
        quantities = list(_quantities(runs[0]))
        for quantity in quantities:
            if not all(quantity.of(run) for run in runs):
                return TimingResult(gap=f"{quantity.title} was not recorded in every timed run.")
        if not quantities and not cell.scenario.trains:
            return TimingResult(gap="The probes timed no step. The command must train for all the steps of timing.*.")
        if all(quantity.signal == "memory" for quantity in quantities):
            return TimingResult(gap="No timed step applied an update. Raise timing.warm_up.")

        above_floor = [quantity for quantity in quantities if any(quantity.of(run) != quantity.floor for run in runs)]
        measured = [self._ratio(quantity, pairs, len(quantities)) for quantity in above_floor]
        subject = Subject(pairs[0][1], cell, "the baseline")
        # One finding for each measure, from the first of its ratios that is worse.
        worse = {ratio.measure: _finding(subject, ratio) for ratio in reversed(measured) if ratio.answer == "worse"}
        undecided = [ratio for ratio in measured if _is_undecided(ratio)]
        if not undecided:
            return TimingResult(measured, list(worse.values()))
        pairs_wanted = max(_pairs_to_decide(ratio, budget) for ratio in undecided)
        return TimingResult(measured, list(worse.values()), _too_noisy(undecided[0]), pairs_wanted)

    def _ratio(self, quantity: _Quantity, pairs: list[tuple[Attempt, Attempt]], quantities: int) -> Ratio:
        comparisons = self._comparisons * quantities if quantity.signal == "bandwidth" else self._comparisons
        forked_in = [baseline.job for baseline, _ in pairs if baseline.interleaved and not baseline.cold]
        shared_error = ratios.error_of_forking(forked_in) if forked_in and quantity.signal != "memory" else 0.0
        ratio, low, high = ratios.interval([quantity.in_pair(*pair) for pair in pairs], comparisons, shared_error)
        threshold = self.bands.get(quantity.signal, THRESHOLDS[quantity.signal])
        return Ratio(
            signal=quantity.signal,
            measure=quantity.measure,
            title=quantity.title,
            pairs=len(pairs),
            ratio=ratio,
            low=low,
            high=high,
            threshold=threshold,
            answer=ratios.answer(ratio, low, high, threshold),
            interleaved=all(baseline.interleaved for baseline, _ in pairs),
        )


def why_not_interleaved(manifest: Manifest, evidence: Evidence, cell: Cell) -> str | None:
    """What keeps the stacks from taking this cell's steps in turn, in words that follow "since"."""
    if not interleaving.fits_in_memory(manifest, evidence, cell):
        return "they may not fit in memory together"
    return timed_runs.why_interleaving_failed(manifest, evidence, cell.id)


def _as_a_spot_check(result: TimingResult, budget: int) -> TimingResult:
    """Nobody asked for these times, so noise alone holds the verdict up only if it could hide a gross slowdown.

    `budget` is the pairs after which a ratio that does not look worse is left at that.
    """
    undecided = [ratio for ratio in result.ratios if _is_undecided(ratio)]
    if not undecided or any(ratio.visible > _NOISIEST_SPOT_CHECK for ratio in undecided):
        return result
    pairs = undecided[0].pairs
    if result.pairs_wanted and any(ratio.looks_worse for ratio in undecided):
        return result
    if result.pairs_wanted and pairs < budget:
        return replace(result, pairs_wanted=min(result.pairs_wanted, budget))
    return replace(result, gap="", pairs_wanted=0)


def _pairs_to_decide(ratio: Ratio, budget: int) -> int:
    """0 once the budget is spent. A test with no fair chance is skipped, since each costs a start of both stacks."""
    if ratio.pairs >= budget:
        return 0
    pairs = ratios.next_test(ratio.pairs, budget)
    if ratios.needs_more_than(pairs, ratio.pairs, ratio.ratio, ratio.high, ratio.threshold):
        return ratios.next_test(pairs, budget)
    return pairs


def _quantities(attempt: Attempt) -> Iterator[_Quantity]:
    if "step_time" in attempt.traces:
        yield _Quantity("step_time", "step_time", "Step time")
        yield _Quantity("step_time", "step_time", _MEAN, statistics.fmean)  # which a stall every few steps moves
    for measure, (collective, message) in cost_figures.collective_times(attempt).items():
        yield _Quantity("bandwidth", measure, f"The time of {collective} on {size(message)}")
    for measure, floor in _LEAST_PEAK.items():
        if measure in attempt.traces and "step_time" in attempt.traces:
            yield _Quantity("memory", measure, f"Peak {measure.split('_')[1]} memory", floor=floor)


def _is_undecided(ratio: Ratio) -> bool:
    """The mean is much the noisier, so it holds a verdict up only while it looks worse."""
    return ratio.answer == "too noisy" and (ratio.title != _MEAN or ratio.looks_worse)


def _too_noisy(ratio: Ratio) -> str:
    return (
        f"Too noisy to tell. {ratio.title} is {ratio} the baseline's after {count(ratio.pairs, 'pair')} of runs, which "
        f"could show a change of {ratio.visible:.0%} or more. Raise timing.repeats, or use quieter nodes."
    )


def _finding(subject: Subject, ratio: Ratio) -> Finding:
    in_turn = "that took their steps in turn" if ratio.interleaved else "in turn"
    summary = (
        f"{ratio.title} is {ratio.ratio:.2f}x the baseline's ({ratio.low:.2f} to {ratio.high:.2f}), over "
        f"{count(ratio.pairs, 'pair')} of runs {in_turn} on the same nodes."
    )
    step = subject.attempt.traces[ratio.measure].steps[0]
    return subject.finding(ratio.signal, ratio.measure, step, summary, factor=ratio.ratio)


def _failure(cell: Cell, runs: list[Attempt]) -> Finding | None:
    if failed := next((run for run in runs if run.status in ("crash", "hang")), None):
        finding = findings.of_failure(Subject(failed, cell, "the baseline"), 1)
        summary = finding.summary.replace(" before the first step ended", "", 1)
        return finding.model_copy(update={"summary": f"{_IN_A_TIMED_RUN}: {summary}"})
    for run in runs:
        if step := first_loss_not_finite(run.measured):
            summary = f"{_IN_A_TIMED_RUN}: Loss is not finite at step {step}."
            return Subject(run, cell, "the baseline").finding("loss", "loss", step, summary, shape="nan")
    return None


def _trained(run: Attempt) -> bool:
    return run.status == "ok" and first_loss_not_finite(run.measured) is None
