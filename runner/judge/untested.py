"""Finds what the user named and no cell tested. Any of it leaves the run undecided, unless a waiver accepts it."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

from packaging.utils import canonicalize_name

from runner.formatting import listing
from runner.judge.cell_notes import CLIPPING_NEVER_ENGAGED
from runner.judge.verdict import CellVerdict, Untested
from runner.plan import packages
from runner.plan.cells import Cell, Requested
from runner.protocol.messages import CONFIG_REFUSED
from runner.store.attempt import Attempt, Evidence
from runner.store.folder import weights_folder
from runner.store.manifest import Manifest, Stack

_LAYERED_PART = re.compile(r"(.*?)\.\d+\.")  # the path of a list of layers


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
        reasons = [*self._requested(), *self._model_parts(), *self._speed()]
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
            if reason := self._why_untested(requested):
                yield requested.name, reason

    def _why_untested(self, requested: Requested) -> str | None:
        cells = [self._verdicts[name] for name in requested.cells if name in self._verdicts]
        if not cells:
            return f"No cell has it. {requested.left_out}"
        never_clipped = all(CLIPPING_NEVER_ENGAGED in cell.notes for cell in cells)
        if requested.typed and requested.name == "clipping=active" and never_clipped:
            return CLIPPING_NEVER_ENGAGED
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

    def _model_parts(self) -> Iterator[tuple[str, str]]:
        """The batches hold only text, so a tower for images or sound is never reached."""
        cure = "Qualify it with your own script, as command=."
        if not self._plan.is_built_in:
            return
        for model in self._plan.models:
            for part in self._evidence.inputs.get(weights_folder(model), {}).get("left_out", []):
                yield part, f"The cells train only the text part of {model}, and leave this part out. {cure}"
            for part in self._parts_without_gradients(model):
                yield part, f"This part of {model} gets no gradient, since the cells train on text alone. {cure}"

    def _parts_without_gradients(self, model: str) -> list[str]:
        """Whole lists of layers. A single expert or tensor may go unused by design."""
        with_gradient: set[str] = set()
        layered: set[str] = set()
        for cell in (cell for cell in self._tested.values() if cell.model == model):
            for trace in filter(None, (attempt.traces.get("gradients") for attempt in self._attempts(cell))):
                for tensor, norm in zip(trace.tensors, trace.sizes[0], strict=True):
                    name = tensor.removeprefix("base_model.model.")  # which peft puts before each
                    if layers := _LAYERED_PART.match(name):
                        layered.add(layers[1])
                    if norm != 0:
                        with_gradient.add(name)
        reached = {path for name in with_gradient for path in _paths_to(name)}
        if not reached:
            return []
        unreached = (next((path for path in _paths_to(name) if path not in reached), None) for name in layered)
        return sorted(set(filter(None, unreached)))

    def _speed(self) -> Iterator[tuple[str, str]]:
        cells = self._verdicts.values()
        compared = self._plan.timed and self._candidate is not self._manifest.baseline
        if compared and all(cell.outcome in ("fixed", "preexisting", "skipped") and not cell.ratios for cell in cells):
            yield "timing", "No cell was timed, since none trains rightly on both stacks. Try another baseline."


def _paths_to(name: str) -> list[str]:
    """`a`, `a.b` and `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
