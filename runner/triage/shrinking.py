"""Shrinks a cell for as long as its finding stays. All the variants of a round are cells of one run."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

from runner.config.record import digest
from runner.formatting import count, listing
from runner.judge.verdict import CellVerdict, Finding
from runner.plan import axes
from runner.plan.axes import Point
from runner.store.folder import RunFolder
from runner.triage.reductions import CellSetup, Reduction
from runner.triage.target import NoFindingError, TargetFinding
from runner.triage.trials import Trial, Trials, path_list

_REPLACED_SETTINGS = ("matrix", "only", "ds_config", "steps", "micro_batch", "global_batch")
_STEPS_TO_TRY = (2, 4, 6)  # the least that a run, a resume and a leak need
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FailingRun:
    """A run, and the finding in one of its cells."""

    run: RunFolder
    target: TargetFinding


@dataclass(frozen=True)
class Shrinker:
    """The search for the simplest cell that still has a finding."""

    target: TargetFinding
    trials: Trials
    repeats: int  # how many runs a variant must pass before it counts as free of the finding

    def run(self) -> FailingRun:
        """Shrinks the cell until no single axis or key can be taken away.

        Raises NoFindingError if the finding does not show again, or if a trial gives no verdict.
        """
        best = self._minimize_steps()
        visited: set[str] = set()
        while True:
            setup = self.setup_of(best.target)
            steps = self.steps_of(best.target)
            setup_id = digest([setup.needed_axes(), list(setup.needed_keys())])
            if setup_id in visited:
                return best
            visited.add(setup_id)
            successes = self._try_each_reduction(setup, steps)
            if not successes:
                return best
            best = self._combine_reductions(setup, successes, steps)

    def setup_of(self, target: TargetFinding) -> CellSetup:
        """Returns the parts of the target's cell that can be simplified."""
        return CellSetup.from_cell(target.cell)

    def steps_of(self, target: TargetFinding) -> int | None:
        """Returns the steps that its run took, or None where the job decided that itself."""
        return target.manifest.plan.steps

    def _fewer_steps(self) -> list[int]:
        all_steps = self.steps_of(self.target)
        if self.target.timed:
            options = {_STEPS_TO_TRY[0]}
        else:
            options = {max(steps, self.target.finding.step) for steps in _STEPS_TO_TRY}
            options.add((all_steps or 0) // 2)
        return sorted(steps for steps in options if 2 <= steps < (all_steps or math.inf))

    def _minimize_steps(self) -> FailingRun:
        """Finds the fewest steps that show the finding. That also checks the cell as it is rewritten for shrinking."""
        for steps in (*self._fewer_steps(), self.steps_of(self.target)):
            _log.info(f"Trying {steps or 'all'} steps")
            (failing_run,) = self._try_setups([self.setup_of(self.target)], steps)
            if failing_run:
                return failing_run
        raise NoFindingError(
            f"The finding did not show again. If it is flaky, raise --repeats. The runs are in {self.trials.home}."
        )

    def _try_each_reduction(self, setup: CellSetup, steps: int | None) -> list[tuple[Reduction, FailingRun]]:
        """Returns, for each axis and key, the largest reduction that keeps the finding."""
        reductions = list(setup.reductions())
        if not reductions:
            return []
        _log.info(f"Trying {count(len(reductions), 'way')} to make it simpler, each alone")
        results = self._try_setups([setup.apply([reduction]) for reduction in reductions], steps)
        successes: dict[str, tuple[Reduction, FailingRun]] = {}
        for reduction, failing_run in zip(reductions, results, strict=True):
            if failing_run:
                successes.setdefault(reduction.name, (reduction, failing_run))
        if successes:
            _log.info(f"  It stays with less of, or without: {listing(successes)}")
        return list(successes.values())

    def _combine_reductions(
        self, setup: CellSetup, successes: list[tuple[Reduction, FailingRun]], steps: int | None
    ) -> FailingRun:
        """Applies all the reductions if that keeps the finding, and otherwise the longest prefix of them that does."""
        successes = sorted(successes, key=lambda success: _priority(success[0]))
        reductions = [reduction for reduction, _ in successes]
        longest_first = range(len(reductions), 1, -1)
        for lengths in (longest_first[:2], longest_first[2:]):
            if not lengths:
                continue
            _log.info("Trying them together")
            for failing_run in self._try_setups([setup.apply(reductions[:length]) for length in lengths], steps):
                if failing_run:
                    return failing_run
        _, first_alone = successes[0]
        return first_alone

    def _try_setups(self, setups: Sequence[CellSetup], steps: int | None) -> list[FailingRun | None]:
        """Runs the setups as the cells of one trial. Returns None for each that does not show the finding."""
        points = [self._point_for(setup) for setup in setups]
        ids = [axes.BUILT_IN.label(axes.resolve(point, 1)) for point in points]
        failing: dict[str, FailingRun] = {}
        for repeat in range(1, self.repeats + 1):
            pending = [point for cell_id, point in zip(ids, points, strict=True) if cell_id not in failing]
            if pending:
                (trial,) = self.trials.run([(f"smaller {repeat}", self._arguments(pending, steps))])
                failing |= self._failing_cells(trial)
        return [failing.get(cell_id) for cell_id in ids]

    def _point_for(self, setup: CellSetup) -> Point:
        """Writes the setup's config to a file, and returns its axes with `ds_config` naming that file."""
        if setup.config is None:
            return setup.axes | {"ds_config": "none"}
        name = f"c{digest(setup.config)[:6]}"
        RunFolder(self.trials.home).write(f"configs/{name}.json", json.dumps(setup.config, indent=1))
        return setup.axes | {"ds_config": name}

    def _arguments(self, points: list[Point], steps: int | None) -> list[str]:
        config_names = dict.fromkeys(point["ds_config"] for point in points if point["ds_config"] != "none")
        config_files = [self.trials.home / "configs" / f"{name}.json" for name in config_names]
        only = ",".join(_hydra_dict(point) for point in points)
        overrides = [
            f"only=[{only}]",
            f"ds_config={path_list(config_files)}",
            "cells=[]",
            f"steps={steps}",
            "global_batch=null",
            f"micro_batch={self.target.cell.micro_batch}",
        ]
        overrides.append(f"timing.enabled={str(self.target.timed).lower()}")
        baseline, candidate = self.trials.ends(self.target.manifest, self.target.candidate)
        return self.trials.arguments_for(baseline, candidate, *overrides, without=_REPLACED_SETTINGS)

    def _failing_cells(self, trial: Trial) -> dict[str, FailingRun]:
        if trial.verdict is None:
            if "No cell of this matrix can run" in trial.problem:
                return {}
            raise NoFindingError(f"A trial gave no answer. {trial.problem} To carry on, repeat the command.")
        manifest = trial.run.manifest()
        failing = {}
        for cell_verdict in trial.verdict.cells:
            if finding := self._matching_finding(cell_verdict):
                target = TargetFinding(manifest, manifest.candidates[0], cell_verdict, finding)
                failing[cell_verdict.id] = FailingRun(trial.run, target)
        return failing

    def _matching_finding(self, cell_verdict: CellVerdict) -> Finding | None:
        target = self.target
        # The other stack must stay as good as it was, or shrinking could end at a fault that both stacks have.
        for side, result in cell_verdict.stacks.items():
            if side == target.finding.stack:
                continue
            if target.cell_verdict.stacks[side].status == "ok" and result.status != "ok":
                return None
        for finding in cell_verdict.findings:
            is_relevant = cell_verdict.outcome == "fixed" if target.fixed else finding.blocks
            if is_relevant and finding.stack == target.finding.stack and target.resembles(finding):
                return finding
        return None


def _priority(reduction: Reduction) -> int:
    """Config keys come first. Fewer ranks come last, since that can conflict with fewer nodes."""
    if reduction.name == "procs_per_node":
        return 2
    return 0 if reduction.key else 1


def _hydra_dict(point: Point) -> str:
    items = [f"{name}:{json.dumps(value, ensure_ascii=False)}" for name, value in point.items()]
    return "{" + ",".join(items) + "}"
