"""Measures what a rank's other threads and processes do while it waits for its turn."""

from __future__ import annotations

import contextlib
import multiprocessing
import threading
import time
from collections.abc import Iterator

from ...protocol import process_table


class BackgroundWork:
    """A thread that prefetches data may use next to no CPU, so it also counts whether any Python thread wakes."""

    def __init__(self) -> None:
        self._waits = 0
        self._waits_with_a_thread_awake = 0
        self._waited_s = 0.0
        self._worked_s = 0.0
        self._had_worker_processes = False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Wraps one wait."""
        switches = _switches_of_other_python_threads()
        began, worked = time.perf_counter(), _seconds_of_other_threads()
        yield
        self._waited_s += time.perf_counter() - began
        self._worked_s += _seconds_of_other_threads() - worked
        self._waits += 1
        self._waits_with_a_thread_awake += switches != _switches_of_other_python_threads()
        self._had_worker_processes |= bool(multiprocessing.active_children())

    def facts(self) -> dict[str, float]:
        """Over all the waits so far. The first is a share of them."""
        return {
            "waits_with_a_thread_awake": self._waits_with_a_thread_awake / max(1, self._waits),
            "cores_used_while_waiting": self._worked_s / self._waited_s if self._waited_s else 0.0,
            "had_worker_processes": self._had_worker_processes,
        }


def _seconds_of_other_threads() -> float:
    return time.process_time() - time.thread_time()


def _switches_of_other_python_threads() -> list[list[bytes]]:
    others = [thread.native_id for thread in threading.enumerate() if thread is not threading.current_thread()]
    return [process_table.context_switches(thread) for thread in others if thread]
