"""Gives a whole run its verdict. Start reading the judge here."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic import Field

from runner.config.record import Record
from runner.judge import (
    cell_notes,
    config_keys,
    costs,
    diagnosis,
    false_overflows,
    groups,
    known_issues,
    outcomes,
    reach,
    reruns,
    unprepared,
)
from runner.judge.assess import Assessor
from runner.judge.known_issues import KnownIssue
from runner.judge.logs import cell_series
from runner.judge.logs.cell_series import CellSeries
from runner.judge.newest import newest_qualified
from runner.judge.outcomes import CellAttempts, Ruling
from runner.judge.probed import between_stacks, gross_costs, setup
from runner.judge.references import References, is_sound
from runner.judge.timing import TimingJudge
from runner.judge.untested import Coverage
from runner.judge.verdict import BLOCKING, CellVerdict, Verdict, qualified
from runner.plan.cells import Cell, Plan
from runner.protocol.version import FORMAT
from runner.store.attempt import Attempt, Evidence
from runner.store.manifest import Manifest, Stack

_Sides = dict[str, CellAttempts]  # by "baseline", and by "candidate" unless the baseline is checked alone
_CONTROL_ALONE = "It is the control, and with one stack there is nothing to compare it with. Name a candidate."


class Criteria(Record):
    """The user's part in a verdict. It can change without anything being run again."""

    format: int = FORMAT
    bands: dict[str, float] = Field(default_factory=dict)  # by signal, in place of the measured ones
    waivers: list[KnownIssue] = Field(default_factory=list)
    repeats: int | None = None  # the most pairs of timed runs for one cell


def judge(manifest: Manifest, evidence: Evidence, criteria: Criteria, issues: Sequence[KnownIssue]) -> Verdict:
    """The verdict on what the run has stored so far. `issues` explain findings, and never stop one from blocking."""
    return _Judge(manifest, evidence, criteria, issues).verdict()


def unfinished(verdict: Verdict, plan: Plan, left: str) -> Verdict:
    """Marks the verdict of a run that has work `left`. It never qualifies, even if no one cell lacks anything."""
    if verdict.qualified:
        undecided = {"outcome": "incomplete", "reason": f"The run is unfinished: {left}"}
        cells = [cell if cell.outcome == "skipped" else cell.model_copy(update=undecided) for cell in verdict.cells]
        regrouped = groups.gather(cells, {cell.id: cell for cell in plan.cells})
        verdict = verdict.model_copy(update={"qualified": None, "cells": cells, "groups": regrouped})
    return verdict.model_copy(update={"unfinished": left, "newest_qualified": None})


class _Judge:
    def __init__(
        self, manifest: Manifest, evidence: Evidence, criteria: Criteria, issues: Sequence[KnownIssue]
    ) -> None:
        self._manifest = manifest
        self._plan = manifest.plan
        self._evidence = evidence
        self._criteria = criteria
        self._issues = issues
        self._references = References(evidence, [stack.name for stack in manifest.stacks], self._plan)
        self._assessor = Assessor(self._references, self._plan.steps, criteria.bands)
        self._timer = TimingJudge(manifest, evidence, criteria.repeats, criteria.bands)

    def verdict(self) -> Verdict:
        cells = self._judge_cells()
        waivers = self._criteria.waivers
        untested = []
        unused_changes = {}
        unchecked_issues = []
        reaches = []
        key_changes = []
        for candidate in self._manifest.candidates:
            its_cells = [cell for cell in cells if cell.candidate == candidate.label]
            coverage = Coverage(self._manifest, self._evidence, candidate, its_cells)
            untested += [
                known_issues.apply_to_untested(gap, candidate.versions, waivers) for gap in coverage.untested()
            ]
            unused_changes[candidate.label] = coverage.unused_changes()
            unchecked_issues += known_issues.unchecked_issues(
                self._issues, self._manifest.baseline, candidate, its_cells
            )
            reaches.append(reach.of_candidate(self._evidence, self._manifest.baseline, candidate, its_cells))
            key_changes += config_keys.changes(self._evidence, self._manifest.baseline, candidate, its_cells)
        verdict = Verdict(
            qualified=qualified(cells, untested),
            cells=cells,
            skipped=self._plan.skipped,
            groups=groups.gather(cells, {cell.id: cell for cell in self._plan.cells}),
            bands=self._criteria.bands,
            stale_waivers=known_issues.stale_waivers(
                waivers, cells, [stack.versions for stack in self._manifest.candidates]
            ),
            untested=untested,
            unused_changes=unused_changes,
            unchecked_issues=unchecked_issues,
            reach=[found for found in reaches if found],
            key_changes=key_changes,
        )
        verdict = verdict.model_copy(update={"newest_qualified": newest_qualified(self._manifest, verdict)})
        return diagnosis.add(self._manifest, self._evidence, self._assessor, verdict)

    def _judge_cells(self) -> list[CellVerdict]:
        """A verdict for each cell and candidate."""
        verdicts: list[CellVerdict] = []
        crashed_on_both: dict[int, _Sides] = {}  # by index in `verdicts`. Only these are kept, to bound the memory
        for cell in self._plan.cells:
            baseline = self._assess(cell, self._manifest.baseline)
            for candidate in self._manifest.candidates:
                sides = {"baseline": baseline}
                if candidate is not self._manifest.baseline:
                    sides["candidate"] = self._assess(cell, candidate)
                verdict = self._judge_cell(cell, candidate, sides)
                if verdict.reason == outcomes.CRASH_ON_BOTH:
                    crashed_on_both[len(verdicts)] = sides
                verdicts.append(verdict)

        with_a_passing_cell = {verdict.candidate for verdict in verdicts if verdict.outcome in ("pass", "fixed")}
        for index, sides in crashed_on_both.items():
            others_pass = verdicts[index].candidate in with_a_passing_cell
            verdicts[index] = reruns.shared_crash(verdicts[index], sides, others_pass)
        return verdicts

    def _assess(self, cell: Cell, stack: Stack) -> CellAttempts:
        attempts = self._evidence.of(stack.name, cell.id)
        return CellAttempts([self._assessor.of_cell(cell, attempt) for attempt in attempts])

    def _judge_cell(self, cell: Cell, candidate: Stack, sides: _Sides) -> CellVerdict:
        """The outcome is reached without version numbers. Known issues and waivers are applied to it afterwards."""
        verdict = self._from_the_evidence(cell, candidate, sides)
        verdict = reruns.abort_at_exit(verdict, sides, self._references.repeats_of(cell))
        verdict = self._with_gross_costs(verdict, cell, sides)
        versions = {"baseline": self._manifest.baseline.versions}
        if "candidate" in sides:
            versions["candidate"] = candidate.versions
        verdict = known_issues.apply(verdict, versions, self._issues, self._criteria.waivers)
        if cell.optional and "candidate" in sides and sides["baseline"].unsupported:
            verdict = known_issues.in_a_new_feature(verdict)
        if verdict.outcome in BLOCKING and any(ratio.answer == "worse" for ratio in verdict.ratios):
            # A slowdown that blocks settles the cell, so its other ratios are not worth more runs.
            return verdict.model_copy(update={"pairs_wanted": 0})
        return verdict

    def _from_the_evidence(self, cell: Cell, stack: Stack, sides: _Sides) -> CellVerdict:
        baseline = sides["baseline"]
        candidate = sides.get("candidate")
        judged = candidate or baseline
        ruling = between_stacks.add(self._rule(cell, baseline, candidate), self._plan, cell, baseline, candidate)
        ruling = false_overflows.add(ruling, self._plan, self._evidence, cell, stack.name, self._manifest.baseline.name)
        timer = self._timer if self._plan.is_timed(cell) else None
        result = costs.add(ruling, cell, sides, timer, self._criteria.bands)

        series = self._logged_series(cell, baseline, candidate)
        ruling = outcomes.with_findings(result.ruling, series.cost_findings)

        notes = [*cell_notes.notes(cell, judged, self._references), *result.notes, *series.notes]
        shown = judged.representative
        if self._plan.command and shown and shown.attempt.status == "ok":
            usual = baseline.representative.attempt if candidate and baseline.representative else None
            notes += between_stacks.notes(self._plan.command, shown, usual)
        if baseline.representative and (reused_from := baseline.representative.attempt.reused_from):
            notes.append(f"The baseline's result is reused from the run of {reused_from}, without its times.")
        return CellVerdict(
            id=cell.id,
            candidate=stack.label,
            axes=cell.relevant_axes,
            architecture=self._evidence.model_facts(cell.model, cell.task).get("architecture", ""),
            outcome=ruling.outcome,
            reason=ruling.reason,
            findings=ruling.findings,
            notes=notes,
            stacks={side: cell_notes.result(sides[side], cell, self._plan, self._evidence) for side in sides},
            bitwise_equal=cell_notes.bitwise_equal(baseline, candidate) if candidate else None,
            confirmed=result.confirmed or series.confirmed or judged.failed_again_when_spawned,
            ran=setup.describe(shown.attempt.measured.facts["ran"]) if shown and shown.is_probed else "",
            ratios=result.timing.ratios,
            growth=result.timing.growth,
            series=series.judged,
            unjudged_series=series.unjudged,
            timing_gap=result.timing.gap,
            pairs_wanted=result.timing.pairs_wanted,
        )

    def _with_gross_costs(self, verdict: CellVerdict, cell: Cell, sides: _Sides) -> CellVerdict:
        """Only for a command, and not between two stored runs, which cannot be run again."""
        if self._plan.command is None or self._manifest.compared or not cell.has_costs:
            return verdict
        runs = {side: [found.attempt for found in sides[side].assessments if found.attempt.has_ended] for side in sides}
        with_times = not verdict.ratios and not verdict.pairs_wanted and not self._plan.shares_gpus(cell.ranks)
        return gross_costs.add(verdict, cell, runs, self._exact_repeats(cell), self._criteria.bands, with_times)

    def _exact_repeats(self, cell: Cell) -> list[Attempt]:
        """Those whose costs count. With probes, a repeat spends time and memory on rounding differently."""
        return [attempt for attempt in self._references.repeats_of(cell) if attempt.probed is None]

    def _logged_series(self, cell: Cell, baseline: CellAttempts, candidate: CellAttempts | None) -> CellSeries:
        """Nothing for a built-in cell. Times are not compared between two stored runs, or on a shared GPU."""
        shown = (candidate or baseline).representative
        if self._plan.is_built_in or shown is None:
            return CellSeries()
        baselines = [*(assessment.attempt for assessment in baseline.assessments), *self._exact_repeats(cell)]
        candidates = (
            [assessment.attempt for assessment in candidate.assessments] if candidate and cell.has_costs else []
        )
        of_two_runs = bool(self._manifest.compared and self._plan.command)
        return cell_series.of(
            cell,
            shown.log,
            [attempt for attempt in candidates if is_sound(attempt)],
            [attempt for attempt in baselines if is_sound(attempt)],
            self._criteria.bands,
            with_times=not of_two_runs and not self._plan.shares_gpus(cell.ranks),
        )

    def _rule(self, cell: Cell, baseline: CellAttempts, candidate: CellAttempts | None) -> Ruling:
        """Whether the cell's results are right, whatever it costs."""
        if cell.cannot_run:
            return Ruling("skipped", f"It cannot run here: {cell.cannot_run}.")
        if reason := unprepared.why(self._manifest, self._evidence, cell):
            return Ruling("skipped", reason)
        if candidate:
            return outcomes.rule(cell, baseline, candidate, self._assessor)
        ruling = outcomes.rule_alone(baseline)
        has_a_control = baseline.representative is not None and baseline.representative.reference_key.kind == "control"
        if ruling.outcome == "pass" and has_a_control and self._plan.controls[cell.reference_group].id == cell.id:
            return Ruling("skipped", _CONTROL_ALONE)
        return ruling
