"""Reads the chased cell on other stacks, each only once."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from runner.config.record import Record, digest
from runner.config.secrets import fit_to_show
from runner.triage.target import Reading, TargetFinding
from runner.triage.trials import Pins, Trial, Trials

_REPEATS_IF_FLAKY = 5
_log = logging.getLogger(__name__)


class Tried(Record):
    point: str
    state: str
    why: str
    folder: str  # within the run's


class StackTrials:
    """A point is the baseline with some changes laid over it."""

    def __init__(self, target: TargetFinding, trials: Trials, repeats: int | None) -> None:
        self._target, self._trials = target, trials
        self.baseline, self.changes = trials.ends(target.manifest, target.candidate)
        self.repeats = repeats_for(target, repeats)
        self.tried: list[Tried] = []
        ends = ({}, self.changes) if target.fixed else (self.changes, {})
        self._read = {self._key(ends[0]): Reading("shows")}
        if self.repeats == 1:
            self._read[self._key(ends[1])] = Reading("clear")

    def like_the_candidate(self, points: Sequence[tuple[str, Pins]]) -> list[bool | None]:
        """Each point comes with its name. One run that shows the finding outweighs any number that do not."""
        open_ = {key: point for point in points if (key := self._key(point[1])) not in self._read}
        for repeat in range(1, self.repeats + 1):
            commands = [
                (name + f" again {repeat}" * (repeat > 1), self._command(pins)) for name, pins in open_.values()
            ]
            if commands:
                _log.info(f"Trying {', '.join(name for name, _ in commands)}")
            for (key, (name, _)), trial in zip(list(open_.items()), self._trials.run(commands), strict=True):
                reading = self._read[key] = self._reading(name, trial)
                if reading.state != "clear":
                    del open_[key]
        states = [self._read[self._key(pins)].state for _, pins in points]
        return [None if state == "unknown" else (state == "shows") != self._target.fixed for state in states]

    def _reading(self, name: str, trial: Trial) -> Reading:
        reading = self._target.read(trial.verdict.cells[0]) if trial.verdict else Reading("unknown", trial.problem)
        folder = trial.run.path.relative_to(self._trials.home.parent).as_posix()
        self.tried.append(Tried(point=name, state=reading.state, why=reading.why, folder=folder))
        told = {"shows": "shows it", "clear": "is clear of it", "unknown": f"is stepped over. {reading.why}"}
        _log.info(f"  {name} {told[reading.state]}")
        return reading

    def _key(self, changes: Pins) -> str:
        return digest({**self.baseline, **changes})

    def _command(self, changes: Pins) -> list[str]:
        more = [f"cells={self._target.cell.id}", *["timing.enabled=false"] * (not self._target.timed)]
        if self._target.relative:
            return self._trials.command(self.baseline, changes or {"env.QUALIFY_UNCHANGED": "1"}, *more)
        return self._trials.command({**self.baseline, **changes}, {}, *more)


def repeats_for(target: TargetFinding, asked: int | None) -> int:
    return asked or (_REPEATS_IF_FLAKY if target.judged.outcome == "flaky" else 1)


def name_of(changes: Pins) -> str:
    return (
        " ".join(f"{key}={fit_to_show(f'candidate.{key}', value)}" for key, value in changes.items()) or "the baseline"
    )
