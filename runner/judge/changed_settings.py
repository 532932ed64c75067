"""Finds the settings whose values in use differ between the stacks, and whether they are why a cell fails."""

from __future__ import annotations

import ast
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from runner.config.record import digest
from runner.dsconfig import keys
from runner.formatting import listing
from runner.judge.assess import Assessor
from runner.judge.measures import OF_COSTS
from runner.judge.verdict import Cause, CellVerdict, ChangedSetting
from runner.plan.cells import Cell
from runner.store.attempt import Attempt, Evidence
from runner.store.manifest import Manifest, Stack

# The engine's names for sections of its config, where they are not the section's own with `_config` added.
_SECTIONS = {"zero_config": "zero_optimization", "bfloat16_config": "bf16", "float16_config": "fp16"}
_LIBRARIES = {"ds": "DeepSpeed", "trainer": "Trainer"}
_PLACES = {"ds": "your DeepSpeed config", "trainer": "TrainingArguments"}
_MOST_TRIED_ALONE = 8
_NOT_SHOWN_BY_A_RUN = (*OF_COSTS, "setup", "data", "applied", "feature")  # signals that need more than one run's values


@dataclass(frozen=True)
class RunWithOldSettings:
    """A run of a cell on the candidate, with some settings put back to the baseline's values."""

    stack: str
    cell: Cell
    settings: tuple[ChangedSetting, ...]

    @property
    def values(self) -> dict[str, Any]:
        """By name, the value to use."""
        return {setting.name: setting.before for setting in self.settings}

    @property
    def task(self) -> str:
        """The name of its task."""
        return f"old-settings.{self.cell.id}.{digest(self.values)[:6]}"


class CauseSearch:
    """Puts back all the changed settings of one failing cell. Unless that leaves it wrong, it then tries each alone."""

    def __init__(
        self, manifest: Manifest, evidence: Evidence, assessor: Assessor, candidate: Stack, judged: CellVerdict
    ) -> None:
        self._evidence = evidence
        self._assessor = assessor
        self._judged = judged
        cell = next(cell for cell in manifest.plan.cells if cell.id == judged.id)
        lead = judged.lead
        settings: tuple[ChangedSetting, ...] = ()
        can_be_shown = lead and lead.signal not in _NOT_SHOWN_BY_A_RUN and lead.measure != "saved_files"
        if can_be_shown and judged.outcome == "regression":
            baseline, failing = (evidence.first_ended(stack.name, cell.id) for stack in (manifest.baseline, candidate))
            # Where only the references differ, the cell would agree with the baseline whatever was put back.
            if baseline and failing and assessor.as_if_on_the_baseline(cell, failing).findings:
                settings = tuple(differences(baseline, failing))
        self._together = RunWithOldSettings(candidate.name, cell, settings)

    def runs(self) -> list[RunWithOldSettings]:
        """Those that it is known to need so far, including any that have ended."""
        together = self._together
        if not together.settings:
            return []
        attempt = self._attempt(together)
        if len(together.settings) == 1 or attempt is None or (attempt.status == "ok" and not self._is_right(together)):
            return [together]
        alone = [RunWithOldSettings(together.stack, together.cell, (setting,)) for setting in together.settings]
        return [*alone[:_MOST_TRIED_ALONE], together]

    def verdict(self) -> CellVerdict:
        """The cell's verdict, with the cause on its first finding, or with a note on the settings that are not it."""
        runs = self.runs()
        if right := next(filter(self._is_right, runs), None):
            return self._judged.with_lead(cause=Cause(settings=list(right.settings), summary=_summary(right.settings)))
        if runs and all(map(self._attempt, runs)):
            changes = listing(map(_describe, self._together.settings))
            return self._judged.with_note(f"{changes}. The cell fails with the old values too.")
        return self._judged

    def _attempt(self, run: RunWithOldSettings) -> Attempt | None:
        return self._evidence.first_ended(run.stack, run.task)

    def _is_right(self, run: RunWithOldSettings) -> bool:
        attempt = self._attempt(run)
        return attempt is not None and self._assessor.as_if_on_the_baseline(run.cell, attempt).right


def differences(baseline: Attempt, candidate: Attempt) -> Iterator[ChangedSetting]:
    """The settings that both runs have, with different values."""
    after = _settings_of(candidate)
    for name, before in _settings_of(baseline).items():
        if name in after and after[name] != before:
            yield ChangedSetting(name=name, before=before, after=after[name])


def _settings_of(attempt: Attempt) -> dict[str, Any]:
    of_trainer = attempt.facts.get("trainer_settings") or attempt.facts.get("probe_notes", {}).get("trainer_settings")
    settings = {f"trainer.{name}": value for name, value in json.loads(of_trainer or "{}").items()}
    for attribute, text in json.loads(attempt.measured.facts.get("effective_config", "{}")).items():
        section, dot, rest = attribute.partition(".")
        section = _SECTIONS.get(section, section.removesuffix("_config"))
        is_a_path = "/" in text  # each attempt has a scratch folder of its own
        if section in keys.KNOWN and not is_a_path:
            settings[f"ds.{section}{dot}{rest}"] = _parse(text)
    return settings


def _parse(text: str) -> Any:
    """The engine's values are stored as Python prints them."""
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text.removeprefix("torch.")
    return value if value is None or isinstance(value, (int, float, list)) else text


def _describe(setting: ChangedSetting) -> str:
    library, _, key = setting.name.partition(".")
    before, after = (_literal(setting, value) for value in (setting.before, setting.after))
    return f"{_LIBRARIES[library]}'s {key} went from {before} to {after}"


def _summary(settings: tuple[ChangedSetting, ...]) -> str:
    cures = []
    for setting in settings:
        library, _, key = setting.name.partition(".")
        cures.append(f"{key} to {_literal(setting, setting.before)} in {_PLACES[library]}")
    old_values = "the old values" if settings[1:] else "the old value"
    return (
        f"{listing(map(_describe, settings))}. Run again with {old_values}, the candidate agrees with the baseline. "
        f"To train as before, set {listing(cures)}."
    )


def _literal(setting: ChangedSetting, value: Any) -> str:
    """As it is written in that library's config."""
    return json.dumps(value) if setting.name.startswith("ds.") else repr(value)
