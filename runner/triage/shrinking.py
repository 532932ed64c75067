"""Shrinks a cell for as long as its finding stays. All the variants of a round are cells of one run."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from runner.config.record import digest
from runner.formatting import count, listing
from runner.judge.verdict import CellVerdict, Finding
from runner.plan import axes
from runner.store.folder import RunFolder
from runner.triage.reductions import Reduction, Shape
from runner.triage.target import NoFindingError, TargetFinding
from runner.triage.trials import Trial, Trials

_REPLACED = ("matrix", "only", "ds_config", "steps", "micro_batch", "global_batch")
_STEPS_TO_TRY = (2, 4, 6)  # the least that a run, a resume and a leak need
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FailingRun:
    """The finding in one cell of one run."""

    run: RunFolder
    target: TargetFinding


@dataclass(frozen=True)
class Shrinker:
    target: TargetFinding
    trials: Trials
    repeats: int

    def run(self) -> FailingRun:
        """At the end, no single axis or key can be taken away."""
        best, settled = self._fewest_steps(), set[str]()
        while True:
            shape, steps = Shape.of(best.target.cell), best.target.manifest.plan.steps
            reductions = list(shape.reductions())
            if (key := digest([shape.needed_axes(), list(shape.needed_keys())])) in settled or not reductions:
                return best
            settled.add(key)
            _log.info(f"Trying {count(len(reductions), 'way')} to make it simpler, each alone")
            working: dict[str, tuple[Reduction, FailingRun]] = {}
            for reduction, seen in zip(
                reductions, self._look([shape.after([one]) for one in reductions], steps), strict=True
            ):
                if seen:
                    working.setdefault(reduction.what, (reduction, seen))
            if not working:
                return best
            _log.info(f"  It stays with less of, or without: {listing(working)}")
            best = self._together(shape, list(working.values()), steps)

    def _fewest_steps(self) -> FailingRun:
        """This also shows that the cell, as it is rewritten for shrinking, still has the finding."""
        steps, first = self.target.manifest.plan.steps, self.target.finding.step
        fewer = (
            {max(one, first) for one in _STEPS_TO_TRY} | {steps // 2} if not self.target.timed else {_STEPS_TO_TRY[0]}
        )
        for tried in (*sorted(one for one in fewer if 2 <= one < steps), steps):
            _log.info(f"Trying {tried} steps")
            if seen := self._look([Shape.of(self.target.cell)], tried)[0]:
                return seen
        raise NoFindingError(
            f"The finding did not show again. If it is flaky, raise --repeats. The runs are in {self.trials.home}."
        )

    def _together(self, shape: Shape, working: list[tuple[Reduction, FailingRun]], steps: int) -> FailingRun:
        """All of them if that works, and else as many as do, taken in order. Fewer nodes and fewer ranks can clash."""
        working = sorted(working, key=lambda one: (one[0].what == "procs_per_node", not one[0].key))
        reductions = [reduction for reduction, _ in working]
        longest_first = range(len(working), 1, -1)
        for sizes in filter(None, (longest_first[:2], longest_first[2:])):
            _log.info("Trying them together")
            if seen := next(filter(None, self._look([shape.after(reductions[:size]) for size in sizes], steps)), None):
                return seen
        return working[0][1]

    def _look(self, shapes: Sequence[Shape], steps: int) -> list[FailingRun | None]:
        points = [self._point(shape) for shape in shapes]
        ids = [axes.label(axes.resolve(point, 1)) for point in points]
        seen: dict[str, FailingRun] = {}
        for repeat in range(1, self.repeats + 1):
            if open_ := [point for name, point in zip(ids, points, strict=True) if name not in seen]:
                (trial,) = self.trials.run([(f"smaller {repeat}", self._command(open_, steps))])
                seen |= self._sightings(trial)
        return [seen.get(name) for name in ids]

    def _point(self, shape: Shape) -> dict[str, axes.Value]:
        if shape.config is None:
            return shape.axes | {"ds_config": "none"}
        name = f"c{digest(shape.config)[:6]}"
        RunFolder(self.trials.home).write(f"configs/{name}.json", json.dumps(shape.config, indent=1))
        return shape.axes | {"ds_config": name}

    def _command(self, points: list[dict[str, axes.Value]], steps: int) -> list[str]:
        names = dict.fromkeys(point["ds_config"] for point in points if point["ds_config"] != "none")
        files = ",".join(
            json.dumps(str(self.trials.home / "configs" / f"{name}.json"), ensure_ascii=False) for name in names
        )
        only = ",".join(
            "{" + ",".join(f"{name}:{json.dumps(value, ensure_ascii=False)}" for name, value in point.items()) + "}"
            for point in points
        )
        more = [f"only=[{only}]", f"ds_config=[{files}]", "cells=[]", f"steps={steps}", "global_batch=null"]
        more += [f"micro_batch={self.target.cell.micro_batch}", *["timing.enabled=false"] * (not self.target.timed)]
        return self.trials.command(
            *self.trials.ends(self.target.manifest, self.target.candidate), *more, without=_REPLACED
        )

    def _sightings(self, trial: Trial) -> dict[str, FailingRun]:
        if trial.verdict is None:
            if "No cell of this matrix can run" in trial.problem:
                return {}
            raise NoFindingError(f"A trial gave no answer. {trial.problem} To carry on, repeat the command.")
        manifest = trial.run.manifest()
        return {
            judged.id: FailingRun(
                trial.run,
                replace(
                    self.target, manifest=manifest, candidate=manifest.candidates[0], judged=judged, finding=finding
                ),
            )
            for judged in trial.verdict.cells
            if (finding := self._finding_in(judged))
        }

    def _finding_in(self, judged: CellVerdict) -> Finding | None:
        """The other stack must stay as good as it was, or this would slide into a fault that both have."""
        target = self.target
        others = [side for side in judged.stacks if side != target.finding.stack]
        if any(target.judged.stacks[side].status == "ok" != judged.stacks[side].status for side in others):
            return None
        counts = [one for one in judged.findings if (judged.outcome == "fixed" if target.fixed else one.blocks)]
        return next((one for one in counts if one.stack == target.finding.stack and target.resembles(one)), None)
