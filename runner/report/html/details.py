"""All that the page shows of one cell beside its verdict: curves, the worst tensors, and DeepSpeed's config."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.judge import measures
from runner.judge.assess import Assessor
from runner.judge.assessment import Assessment
from runner.judge.outcomes import CellAttempts
from runner.judge.verdict import CellVerdict, Finding
from runner.plan.cells import Cell
from runner.report import wording
from runner.report.costs import Table
from runner.report.html import charts, log_charts
from runner.report.html.charts import Chart, Curves
from runner.report.html.log_charts import LoggedCurve
from runner.store.attempt import SCALAR, Evidence

_MAX_POINTS = 300
_WORST_TENSORS = 5
_MAX_LOGGED_CURVES = 6


@dataclass(frozen=True)
class Details:
    """The charts and tables of one cell."""

    charts: list[Chart]
    tensors: Table  # those furthest from the reference
    config_changes: Table  # how DeepSpeed's effective config differs between the stacks
    given_config: str  # the cell's config, as JSON
    effective_config: dict[str, str]  # as the engine held it, on the last stack that recorded one
    modules: Chart | None = None  # of a cell that was traced


def for_cell(
    cell_verdict: CellVerdict, cell: Cell, stacks: dict[str, str], evidence: Evidence, assessor: Assessor
) -> Details:
    """Builds the details from each side's representative attempt. `stacks` names the stack of each side."""
    assessments = {}
    for side, stack in stacks.items():
        attempts = CellAttempts([assessor.of_cell(cell, attempt) for attempt in evidence.of(stack, cell.id)])
        if attempts.representative:
            assessments[side] = attempts.representative
    is_logged = any(assessment.attempt.facts.get("logged") for assessment in assessments.values())
    lead = cell_verdict.lead
    leads_with_its_log = any(
        assessment.log and lead and _is_among(lead, assessment.log.findings) for assessment in assessments.values()
    )
    if is_logged and (leads_with_its_log or not cell_verdict.ran):
        all_charts = [log_charts.draw(curve) for curve in _logged_curves(cell_verdict, assessments)]
    else:
        all_curves = [_curves(name, cell_verdict, assessments) for name in _measures_to_draw(cell_verdict, assessments)]
        all_charts = [charts.curves(curves) for curves in all_curves if curves.observed]
    configs = {
        side: json.loads(assessment.attempt.measured.facts.get("effective_config", "{}"))
        for side, assessment in assessments.items()
    }
    return Details(
        charts=all_charts,
        tensors=_worst_tensors(cell_verdict, assessments),
        config_changes=_config_changes(configs),
        given_config=json.dumps(cell.ds_config, indent=2, ensure_ascii=False) if cell.ds_config else "",
        effective_config=next((config for config in reversed(configs.values()) if config), {}),
    )


def _is_among(finding: Finding, others: list[Finding]) -> bool:
    """The verdict's copy of a finding may have had a sentence added."""
    return any(finding.summary.startswith(other.summary) for other in others)


def _measures_to_draw(cell_verdict: CellVerdict, assessments: dict[str, Assessment]) -> list[str]:
    names = []
    if cell_verdict.lead and measures.find(cell_verdict.lead.measure):
        names.append(cell_verdict.lead.measure)
    all_report_a_norm = all("grad_norm" in assessment.attempt.measured.traces for assessment in assessments.values())
    names += ["loss", "grad_norm" if all_report_a_norm else "measured_grad_norm"]
    return list(dict.fromkeys(names))


def _curves(name: str, cell_verdict: CellVerdict, assessments: dict[str, Assessment]) -> Curves:
    observed = {}
    deviations = {}
    for side, assessment in assessments.items():
        trace = assessment.attempt.measured.traces.get(name)
        if trace and trace.tensors == SCALAR:
            observed[side] = assessment.attempt.measured.series(name)
            if name in assessment.deviations:
                deviations[side] = assessment.deviations[name]
    first_bad = _first_bad_step(name, cell_verdict)
    steps_to_draw = _steps_to_draw(list(observed.values()), first_bad)

    def thinned(steps: Iterable[int], values: Any) -> dict[int, float]:
        pairs = zip(steps, np.ravel(values), strict=True)
        return {step: float(value) for step, value in pairs if step in steps_to_draw}

    measure = measures.find(name)
    longest = max(reversed(deviations.values()), key=lambda deviation: len(deviation.expected.steps), default=None)
    return Curves(
        title=measure.title.partition(",")[0].removeprefix("The ") if measure else name,
        observed={side: thinned(series, list(series.values())) for side, series in observed.items()},
        gaps={
            side: thinned(deviation.observed.steps, np.abs(deviation.observed.sizes - deviation.expected.sizes))
            for side, deviation in deviations.items()
        },
        reference=thinned(longest.expected.steps, longest.expected.sizes) if longest else {},
        band=thinned(longest.expected.steps, longest.width) if longest else {},
        first_bad=first_bad,
    )


def _logged_curves(cell_verdict: CellVerdict, assessments: dict[str, Assessment]) -> list[LoggedCurve]:
    """Those with a finding first, then the loss, the gradient norm, the evaluations, and one series of speed."""
    log = list(assessments.values())[-1].log
    results = log.curves if log else {}
    titles = {"loss": "Loss"} | {series.measure: series.title for series in cell_verdict.series}
    speeds = [series.measure for series in cell_verdict.series if series.signal == "step_time" and series.points > 1]
    curves = []
    for name in dict.fromkeys([*(finding.measure for finding in cell_verdict.findings), "loss", *results, *speeds[:1]]):
        attempts = {side: assessment.attempt for side, assessment in assessments.items()}
        traces = {side: attempt.traces[name] for side, attempt in attempts.items() if name in attempt.traces}
        if traces:
            title = titles.get(name, name).removeprefix("The ")
            first_bad = _first_bad_step(name, cell_verdict) if measures.find(name) else None  # a cost has no first step
            curves.append(LoggedCurve(title, traces, results.get(name), first_bad))
    return curves[:_MAX_LOGGED_CURVES]


def _first_bad_step(name: str, cell_verdict: CellVerdict) -> int | None:
    findings = [finding for finding in cell_verdict.findings if finding.measure == name and not finding.of_reference]
    if not findings:
        return None
    return min(findings, key=lambda finding: (not finding.blocks, finding.step)).step


def _steps_to_draw(all_series: list[dict[int, float]], first_bad: int | None) -> set[int]:
    """Thins a long run evenly, keeping its last step, its first bad step, and where each series stops being finite."""
    steps = sorted({step for series in all_series for step in series})
    stride = max(1, len(steps) // _MAX_POINTS)
    kept = {*steps[::stride], *steps[-1:]}
    if first_bad is not None:
        kept.add(first_bad)
    for series in all_series:
        non_finite = [step for step, value in series.items() if not np.isfinite(value)]
        kept.update(non_finite[:1])
    return kept


def _worst_tensors(cell_verdict: CellVerdict, assessments: dict[str, Assessment]) -> Table:
    """Lists the worst tensors of the most important finding that is measured tensor by tensor."""
    findings = sorted(cell_verdict.findings, key=lambda finding: (not finding.blocks, finding is not cell_verdict.lead))
    for finding in findings:
        if finding.stack not in assessments:
            continue
        deviation = assessments[finding.stack].deviations.get(finding.measure)
        if deviation is None or deviation.observed.tensors == SCALAR or not deviation.outside:
            continue
        step_index = deviation.first_row
        excess = deviation.excess[step_index]
        outside = [index for index in np.argsort(-excess, kind="stable") if excess[index] > 1]
        rows = []
        for index in outside[:_WORST_TENSORS]:
            observed = wording.figure(float(deviation.observed.sizes[step_index, index]), ".4g")
            expected = wording.figure(float(deviation.expected.sizes[step_index, index]), ".4g")
            bands_away = f"{excess[index]:,.1f}" if np.isfinite(excess[index]) else "not finite"
            rows.append([deviation.observed.tensors[index], observed, expected, bands_away])
        step = deviation.observed.steps[step_index]
        note = (
            f"The {finding.stack}'s {finding.measure.replace('_', ' ')} at step {step}: "
            f"{len(outside)} of {len(deviation.observed.tensors)} tensors are outside their band."
        )
        return Table("The worst tensors", ["Tensor", "Norm", "Expected", "Bands away"], rows, note)
    return Table("", [], [])


def _config_changes(configs: dict[str, dict[str, str]]) -> Table:
    title = "DeepSpeed's effective config"
    header = ["Key", "Baseline", "Candidate"]
    baseline = configs.get("baseline")
    candidate = configs.get("candidate")
    if not baseline or not candidate:
        return Table(title, header, [])
    shared_keys = sorted(baseline.keys() & candidate.keys())
    # Each attempt has a scratch folder of its own, so such paths always differ.
    changed_keys = [key for key in shared_keys if baseline[key] != candidate[key] and "/scratch" not in candidate[key]]
    one_sided_keys = sorted(baseline.keys() ^ candidate.keys())
    rows = [[key, baseline.get(key, "absent"), candidate.get(key, "absent")] for key in changed_keys + one_sided_keys]
    if not rows:
        return Table(title, header, rows, "It is the same on both stacks.")
    note = f"Values that differ between the stacks: {len(changed_keys)}. Keys that only one has: {len(one_sided_keys)}."
    return Table(title, header, rows, note)
