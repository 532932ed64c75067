"""Launches round after round until nothing more is wanted."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from runner.judge.verdict import Verdict
from runner.launch.interface import Launcher
from runner.rounds import input_cache, jobs, wanted
from runner.rounds.jobs import Dispatcher
from runner.rounds.orders import Order
from runner.store.attempt import Attempt, Evidence
from runner.store.collect import Collector
from runner.worker.protocol import RESULT_FILE

_TRIES = 3  # of one task, by one command
_POLL_S = 0.1


class Observer(Protocol):
    def round_begins(self, title: str, tasks: int) -> None: ...

    def attempt_ends(self, attempt: Attempt) -> None: ...


@dataclass
class Rounds:
    dispatcher: Dispatcher
    collector: Collector
    launcher: Launcher
    judge: Callable[[Evidence], Verdict]
    observer: Observer
    _tries: Counter[tuple[str, str]] = field(default_factory=Counter)

    def run(self) -> None:
        manifest = self.dispatcher.manifest
        groundwork = functools.partial(wanted.groundwork, manifest, earlier=self.collector.evidence())
        try:
            if not self._repeat("Checking stacks and making inputs", groundwork):
                return
            input_cache.keep(self.dispatcher.run, manifest)
            while self._round("Training", lambda seen: wanted.measurements(manifest, seen)) or self._round(
                "Confirming from a cold start", lambda seen: wanted.confirmations(manifest, seen, self.judge(seen))
            ):
                pass
        finally:
            self.launcher.cancel()

    def _repeat(self, title: str, want: Callable[[Evidence], list[Order]]) -> bool:
        """Whether all that was wanted got done."""
        while self._round(title, want):
            pass
        return not want(self.collector.evidence())

    def _round(self, title: str, want: Callable[[Evidence], list[Order]]) -> bool:
        """Whether there was anything to launch."""
        evidence = self.collector.evidence()
        orders = []
        for order in want(evidence):
            self._tries[order.stack, order.task] += 1
            tries = self._tries[order.stack, order.task]
            if tries <= _TRIES + order.cold:
                # The last try is cold: a stack that kills its warm parent then shows as the crash that it is.
                orders.append(replace(order, cold=True) if tries == _TRIES else order)
        if not orders:
            return False

        self.observer.round_begins(title, len(orders))
        awaited: list[Path] = []
        for packed in jobs.pack(orders):
            job, attempts = self.dispatcher.write(packed, evidence)
            self.launcher.submit(job)
            awaited += attempts
        self._await(awaited)
        return True

    def _await(self, awaited: list[Path]) -> None:
        while True:
            over = all(state == "ended" for state in self.launcher.poll().values())
            for folder in [folder for folder in awaited if over or (folder / RESULT_FILE).exists()]:
                awaited.remove(folder)
                self.observer.attempt_ends(self.collector.attempt(folder))
            if over:
                return
            time.sleep(_POLL_S)
