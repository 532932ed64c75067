"""All that the page shows of one cell beside its verdict: curves, the worst tensors, and DeepSpeed's config."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.judge import measures
from runner.judge.assess import Assessment, Assessor
from runner.judge.outcomes import CellAttempts
from runner.judge.verdict import CellVerdict
from runner.plan.cells import Cell
from runner.report import wording
from runner.report.costs import Table
from runner.report.html import charts
from runner.report.html.charts import Chart, Curves
from runner.store.attempt import SCALAR, Evidence

_MOST_POINTS = 300
_WORST_TENSORS = 5


@dataclass(frozen=True)
class Details:
    charts: list[Chart]
    tensors: Table
    config_changes: Table
    given_config: str
    effective_config: dict[str, str]


def of(judged: CellVerdict, cell: Cell, stacks: dict[str, str], evidence: Evidence, assessor: Assessor) -> Details:
    """`stacks` names the stack of each side."""
    standings = {
        side: CellAttempts([assessor.of_cell(cell, one) for one in evidence.of(stack, cell.id)])
        for side, stack in stacks.items()
    }
    sides = {side: standing.representative for side, standing in standings.items() if standing.representative}
    norm = "grad_norm" if all("grad_norm" in one.attempt.traces for one in sides.values()) else "measured_grad_norm"
    lead = [judged.lead.measure] if judged.lead and measures.find(judged.lead.measure) else []
    drawn = [_curves(name, judged, sides) for name in dict.fromkeys([*lead, "loss", norm])]
    configs = {side: json.loads(one.attempt.facts.get("effective_config", "{}")) for side, one in sides.items()}
    return Details(
        charts=[charts.curves(one) for one in drawn if one.observed],
        tensors=_tensors(judged, sides),
        config_changes=_config_changes(configs),
        given_config=json.dumps(cell.ds_config, indent=2, ensure_ascii=False) if cell.ds_config else "",
        effective_config=next(filter(None, reversed(configs.values())), {}),
    )


def _curves(name: str, judged: CellVerdict, sides: dict[str, Assessment]) -> Curves:
    measure = measures.find(name)
    title = measure.title.partition(",")[0].removeprefix("The ") if measure else name
    traces = {side: one.attempt.traces.get(name) for side, one in sides.items()}
    observed = {side: sides[side].attempt.series(name) for side, one in traces.items() if one and one.tensors == SCALAR}
    compared = {side: sides[side].deviations[name] for side in observed if name in sides[side].deviations}
    own = [one for one in judged.findings if one.measure == name and not one.of_reference]
    first_bad = min(own, key=lambda one: (not one.blocks, one.step)).step if own else None
    steps = sorted({step for series in observed.values() for step in series})
    broken = [next((step for step, value in one.items() if not np.isfinite(value)), None) for one in observed.values()]
    shown = {*steps[:: max(1, len(steps) // _MOST_POINTS)], *steps[-1:], first_bad, *broken}

    def series(at: Any, values: Any) -> dict[int, float]:
        return {step: float(value) for step, value in zip(at, np.ravel(values), strict=True) if step in shown}

    longest = max(reversed(compared.values()), key=lambda one: len(one.expected.steps), default=None)
    return Curves(
        title=title,
        observed={side: series(one, list(one.values())) for side, one in observed.items()},
        gaps={
            side: series(one.observed.steps, np.abs(one.observed.sizes - one.expected.sizes))
            for side, one in compared.items()
        },
        reference=series(longest.expected.steps, longest.expected.sizes) if longest else {},
        band=series(longest.expected.steps, longest.width) if longest else {},
        first_bad=first_bad,
    )


def _tensors(judged: CellVerdict, sides: dict[str, Assessment]) -> Table:
    for finding in sorted(judged.findings, key=lambda one: (not one.blocks, one is not judged.lead)):
        deviation = sides[finding.stack].deviations.get(finding.measure) if finding.stack in sides else None
        if deviation is None or deviation.observed.tensors == SCALAR or not deviation.outside:
            continue
        row = deviation.first_row
        worst = [at for at in np.argsort(-deviation.excess[row], kind="stable") if deviation.excess[row, at] > 1]
        rows = [
            [
                deviation.observed.tensors[at],
                *(wording.figure(float(one.sizes[row, at]), ".4g") for one in (deviation.observed, deviation.expected)),
                f"{deviation.excess[row, at]:,.1f}" if np.isfinite(deviation.excess[row, at]) else "not finite",
            ]
            for at in worst[:_WORST_TENSORS]
        ]
        what = f"The {finding.stack}'s {finding.measure.replace('_', ' ')} at step {deviation.observed.steps[row]}"
        note = f"{what}: {len(worst)} of {len(deviation.observed.tensors)} tensors are outside their band."
        return Table("The worst tensors", ["Tensor", "Norm", "Expected", "Bands away"], rows, note)
    return Table("", [], [])


def _config_changes(configs: dict[str, dict[str, str]]) -> Table:
    title, header = "DeepSpeed's effective config", ["Key", "Baseline", "Candidate"]
    theirs, ours = configs.get("baseline"), configs.get("candidate")
    if not theirs or not ours:
        return Table(title, header, [])
    # Each attempt has a scratch folder of its own.
    moved = [
        key for key in sorted(theirs.keys() & ours.keys()) if theirs[key] != ours[key] and "/scratch" not in ours[key]
    ]
    rows = [
        [key, theirs.get(key, "absent"), ours.get(key, "absent")]
        for key in (*moved, *sorted(theirs.keys() ^ ours.keys()))
    ]
    note = f"Values that differ between the stacks: {len(moved)}. Keys that only one has: {len(rows) - len(moved)}."
    return Table(title, header, rows, note if rows else "It is the same on both stacks.")
