"""Finds what the user named and no cell tested. Any of it leaves the run undecided, unless a waiver accepts it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from packaging.utils import canonicalize_name

from runner.formatting import listing
from runner.judge import model_parts, unprepared
from runner.judge.cell_notes import CLIPPING_NEVER_ENGAGED, NO_ROUTER_LOSS
from runner.judge.verdict import CellVerdict, Untested
from runner.plan import packages
from runner.plan.cells import Cell, Requested
from runner.protocol.messages import CONFIG_REFUSED
from runner.store.attempt import Attempt, Evidence
from runner.store.folder import weights_folder
from runner.store.manifest import Manifest, Stack

# By the value of an axis, the note of a cell in which it changed nothing.
_WITHOUT_EFFECT = {"clipping=active": CLIPPING_NEVER_ENGAGED, "router_loss=true": NO_ROUTER_LOSS}


class Coverage:
    """What one candidate's cells have tested."""

    def __init__(self, manifest: Manifest, evidence: Evidence, candidate: Stack, cells: list[CellVerdict]) -> None:
        self._manifest = manifest
        self._plan = manifest.plan
        self._evidence = evidence
        self._candidate = candidate
        self._verdicts = {cell.id: cell for cell in cells}
        # With one stack a control is skipped. It is tested by the cells that agree with it.
        agreeing = [cell for cell in self._plan.runnable() if self._verdicts[cell.id].outcome == "pass"]
        controls = {self._plan.controls[cell.reference_group].id for cell in agreeing}
        self._tested = {
            cell.id: cell
            for cell in self._plan.cells
            if self._verdicts[cell.id].tested or (cell.id in controls and self._attempts(cell))
        }

    def untested(self) -> list[Untested]:
        """Everything that the user named and no cell tested, each with the cause and the cure."""
        reasons = [*self._models(), *self._requested(), *self._speed()]
        if self._tested and self._python_was_not_used():
            reasons.append(("python", self._why_python_was_not_used()))
        elif self._tested:
            reasons += self._packages()
        return [Untested(candidate=self._candidate.label, name=name, reason=reason) for name, reason in reasons]

    def unused_changes(self) -> list[str]:
        """The packages that differ from the baseline's, and that no cell used."""
        return [name for name in self._changed_packages() if self._tested and not self._was_used(name)]

    def _attempts(self, cell: Cell) -> list[Attempt]:
        return [attempt for attempt in self._evidence.of(self._candidate.name, cell.id) if attempt.status == "ok"]

    def _requested(self) -> Iterator[tuple[str, str]]:
        for requested in self._plan.requested:
            is_reported_as_a_model = requested.cells and self._unprepared.issuperset(requested.cells)
            if not is_reported_as_a_model and (reason := self._why_untested(requested)):
                yield requested.name, reason

    def _why_untested(self, requested: Requested) -> str | None:
        cells = [self._verdicts[name] for name in requested.cells if name in self._verdicts]
        if not cells:
            return f"No cell has it. {requested.left_out}"
        had_no_effect = _WITHOUT_EFFECT.get(requested.name)
        if requested.typed and had_no_effect and all(had_no_effect in cell.notes for cell in cells):
            return had_no_effect
        if any(cell.id in self._tested for cell in cells):
            return None
        if not requested.typed and all(cell.reason.startswith(CONFIG_REFUSED) for cell in cells):
            return None
        example = cells[0]
        subject = "It" if example.id == requested.name else f"Its cell {example.id}"
        if example.outcome == "skipped":
            return f"{subject} was skipped. {example.reason}"
        return f"{subject} crashes on both stacks, so it shows nothing of the candidate. Try another baseline."

    def _packages(self) -> Iterator[tuple[str, str]]:
        baseline = self._manifest.baseline
        candidate = self._candidate
        changed = self._changed_packages()
        named = {*baseline.named, *candidate.named, *candidate.listed}
        if candidate is baseline:
            wanted = [name for name in baseline.named if name in baseline.versions]
        elif self._only_packages_differ() and not any(map(self._was_used, changed)):
            wanted = changed
        else:
            wanted = [name for name in changed if name in named]
        for name in wanted:
            if not self._was_used(name):
                yield name, self._why_package_was_not_used(name)

    def _changed_packages(self) -> list[str]:
        differences = self._manifest.baseline.differences(self._candidate)
        return [name for name in differences if name in self._candidate.versions]

    def _only_packages_differ(self) -> bool:
        """No package is gone, and the image, Python, variables and config are the same."""
        differences = self._manifest.baseline.differences(self._candidate)
        return differences.keys() <= {*self._candidate.versions, "base environment"}

    def _was_used(self, package: str) -> bool:
        if package in packages.USAGE and self._plan.is_built_in:
            usage = packages.USAGE[package]
            return any(usage.holds(cell.axes) for cell in self._tested.values())
        modules = self._evidence.stack_facts(self._candidate.name).get("modules", {}).get(package)
        if modules is None or self._imported is None:
            return True
        return package in self._looked_up or not self._imported.isdisjoint(modules)

    @functools.cached_property
    def _imported(self) -> set[str] | None:
        """None where no cell ran through, or the run is from before imports were recorded."""
        recorded = [facts["imported"] for facts in self._facts() if "imported" in facts]
        return set().union(*recorded) if recorded else None

    @functools.cached_property
    def _looked_up(self) -> set[str]:
        return {canonicalize_name(name) for facts in self._facts() for name in facts.get("looked_up", [])}

    def _why_package_was_not_used(self, package: str) -> str:
        if not self._plan.is_built_in:
            return "The command never imports the stack's copy of it. Use a command that does, or drop that pin."
        if package in packages.USAGE:
            return packages.USAGE[package].cure
        return "No cell imports it. Qualify it with a script that does, as command=."

    def _facts(self) -> list[dict[str, Any]]:
        return [attempt.facts for cell in self._tested.values() for attempt in self._attempts(cell)]

    def _python_was_not_used(self) -> bool:
        """That is in order only where the stacks have the same packages, and differ in a variable or a config."""
        answers = [facts["used_stack_python"] for facts in self._facts() if "used_stack_python" in facts]
        about_packages = self._candidate is self._manifest.baseline or bool(self._changed_packages())
        return about_packages and not all(answers)

    def _why_python_was_not_used(self) -> str:
        others = sorted({path for facts in self._facts() for path in facts.get("other_pythons", [])})
        instead = f" It ran {listing(others)}." if others else ""
        return (
            f"The command never ran the stack's Python.{instead} Start it with `python` or `python -m`, with no path, "
            "and pin the package of any console script. In an image, keep $PYTHONPATH if you set it."
        )

    @functools.cached_property
    def _unprepared(self) -> set[str]:
        """The ids of the cells whose model the user named, and no stack could prepare."""
        return {
            cell.id
            for cell in self._plan.runnable()
            if cell.model not in self._plan.optional_models
            and unprepared.failure(self._manifest, self._evidence, weights_folder(cell.model, cell.task))
        }

    def _models(self) -> Iterator[tuple[str, str]]:
        """Each model that could not be prepared, and each part of one that the cells did not train."""
        for model in (name for name in self._plan.models if name not in self._plan.optional_models):
            cells = [cell for cell in self._plan.cells if cell.model == model]
            if lost := [cell for cell in cells if cell.id in self._unprepared]:
                yield f"model={model}", self._verdicts[lost[0].id].reason
            if not self._plan.is_built_in:
                continue
            tested = [cell for cell in cells if cell.id in self._tested]
            for part, why in model_parts.untested(tested, self._evidence, self._candidate.name).items():
                yield part, f"This part of {model} {why}. Qualify it with your own script, as command=."

    def _speed(self) -> Iterator[tuple[str, str]]:
        cells = self._verdicts.values()
        compared = self._plan.times_every_cell and self._candidate is not self._manifest.baseline
        if compared and all(cell.outcome in ("fixed", "preexisting", "skipped") and not cell.ratios for cell in cells):
            yield "timing", "No cell was timed, since none trains rightly on both stacks. Try another baseline."
