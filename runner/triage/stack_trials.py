"""Runs the target finding's cell on other stacks, and remembers the result for each."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from runner.config.record import Record, digest
from runner.config.secrets import mask_override
from runner.triage.target import Observation, TargetFinding
from runner.triage.trials import UNCHANGED, Pins, Trial, Trials

_REPEATS_IF_FLAKY = 5
_log = logging.getLogger(__name__)


class TrialRecord(Record):
    """One entry of `trials` in bisect.json."""

    point: str  # the name of the stack that was tried
    state: str  # as in Observation
    why: str
    folder: str  # relative to the run folder


class StackTrials:
    """Tries stacks that are the baseline with some changes applied.

    Attributes:
        baseline: The baseline's pins.
        changes: What the candidate changes.
        repeats: How many runs a stack must pass before it counts as free of the finding.
        records: The trials so far.
    """

    def __init__(self, target: TargetFinding, trials: Trials, repeats: int | None) -> None:
        self._target = target
        self._trials = trials
        self.baseline, self.changes = trials.ends(target.manifest, target.candidate)
        self.repeats = repeats_for(target, repeats)
        self.records: list[TrialRecord] = []

        # The first run has tried both ends, though only once.
        bad_end = {} if target.fixed else self.changes
        good_end = self.changes if target.fixed else {}
        self._observations = {self._stack_id(bad_end): Observation("shows")}
        if self.repeats == 1:
            self._observations[self._stack_id(good_end)] = Observation("clear")

    def like_the_candidate(self, stacks: Sequence[tuple[str, Pins]]) -> list[bool | None]:
        """Tells whether each stack, given as a name and its changes, behaves like the candidate.

        None means that it gave no answer. One run that shows the finding outweighs any number that do not.
        """
        pending = {}
        for name, changes in stacks:
            stack_id = self._stack_id(changes)
            if stack_id not in self._observations:
                pending[stack_id] = (name, changes)
        for repeat in range(1, self.repeats + 1):
            self._run_once(pending, repeat)
            pending = {key: stack for key, stack in pending.items() if self._observations[key].state == "clear"}
        return [self._is_like_the_candidate(changes) for _, changes in stacks]

    def _run_once(self, stacks: dict[str, tuple[str, Pins]], repeat: int) -> None:
        suffix = f" again {repeat}" if repeat > 1 else ""
        commands = [(name + suffix, self._arguments(changes)) for name, changes in stacks.values()]
        if commands:
            _log.info(f"Trying {', '.join(name for name, _ in commands)}")
        for stack_id, trial in zip(stacks, self._trials.run(commands), strict=True):
            name, _ = stacks[stack_id]
            self._observations[stack_id] = self._record(name, trial)

    def _record(self, name: str, trial: Trial) -> Observation:
        if trial.verdict:
            observation = self._target.observe(trial.verdict.cells[0])
        else:
            observation = Observation("unknown", trial.problem)
        folder = trial.run.path.relative_to(self._trials.home.parent).as_posix()
        self.records.append(TrialRecord(point=name, state=observation.state, why=observation.why, folder=folder))
        phrases = {
            "shows": "shows the finding",
            "clear": "does not show the finding",
            "unknown": f"is skipped. {observation.why}",
        }
        _log.info(f"  {name} {phrases[observation.state]}")
        return observation

    def _is_like_the_candidate(self, changes: Pins) -> bool | None:
        state = self._observations[self._stack_id(changes)].state
        if state == "unknown":
            return None
        candidate_state = "clear" if self._target.fixed else "shows"
        return state == candidate_state

    def _stack_id(self, changes: Pins) -> str:
        return digest({**self.baseline, **changes})

    def _arguments(self, changes: Pins) -> list[str]:
        overrides = [f"cells={self._target.cell.id}"]
        overrides.append(f"timing.enabled={str(self._target.timed).lower()}")
        if not self._target.needs_baseline:
            return self._trials.arguments_for({**self.baseline, **changes}, {}, *overrides)
        return self._trials.arguments_for(self.baseline, changes or UNCHANGED, *overrides)


def repeats_for(target: TargetFinding, requested: int | None) -> int:
    """Chooses how many clean runs show that a finding is absent. `requested` is the user's --repeats."""
    if requested:
        return requested
    return _REPEATS_IF_FLAKY if target.cell_verdict.outcome == "flaky" else 1


def describe_changes(changes: Pins) -> str:
    """Names a stack by its changes to the baseline, without secrets."""
    if not changes:
        return "the baseline"
    return " ".join(f"{key}={mask_override(f'candidate.{key}', value)}" for key, value in changes.items())
