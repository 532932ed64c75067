"""Counts how often one command has tried each task."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from runner.judge import timed_runs
from runner.scheduler.task_requests import TaskRequest
from runner.store.attempt import Attempt


class Tries:
    """Holds each task to the `tries` setting. The two halves of a pair of timed runs share their tries."""

    def __init__(self, allowed: int) -> None:
        self._allowed = allowed
        self._used: Counter[tuple[str, str]] = Counter()
        self._interleaved: set[tuple[str, str]] = set()

    def take(self, requests: list[TaskRequest]) -> list[TaskRequest]:
        """Uses a try of each, and returns those that had one left.

        The last try is spawned, so that a stack which kills the parent of forked ranks shows as the crash that it is.
        """
        for request in requests:
            key = _key(request.stack, request.task)
            if request.interleaved:
                self._interleaved.add(key)
            elif key in self._interleaved:  # interleaving has failed, and the task itself has not
                self._interleaved.remove(key)
                self.renew(request)
        self._used.update({_key(request.stack, request.task) for request in requests})
        granted = []
        for request in requests:
            used = self._used[_key(request.stack, request.task)]
            limit = self._allowed + 1 if request.cold else self._allowed  # a confirmation follows a try that ended
            if used <= limit:
                is_last = used == self._allowed and self._allowed > 1
                granted.append(replace(request, cold=True) if is_last else request)
        return granted

    def give_back(self, never_started: Iterable[Attempt], started: Iterable[Attempt]) -> None:
        """Tasks that never started use no try."""
        unused = {_key(attempt.stack, attempt.task) for attempt in never_started}
        self._used.subtract(unused - {_key(attempt.stack, attempt.task) for attempt in started})

    def renew(self, request: TaskRequest) -> None:
        """Gives a task all its tries again."""
        del self._used[_key(request.stack, request.task)]


def _key(stack: str, task: str) -> tuple[str, str]:
    return ("", task) if timed_runs.is_timed_run(f"{stack}/{task}") else (stack, task)
