"""Takes each new import for progress. From cold shared storage the libraries can take minutes, and that is no hang."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

_REPORT_EVERY_S = 0.5


@contextlib.contextmanager
def reported_to(report: Callable[[], None]) -> Iterator[None]:
    """Calls `report` as the block imports modules. A loop that tries one import again and again is not progress."""
    finder = _ReportingFinder(report)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path[:] = [other for other in sys.meta_path if other is not finder]


class _ReportingFinder:
    """Finds nothing itself, so that Python goes on to its other finders."""

    def __init__(self, report: Callable[[], None]) -> None:
        self._report = report
        self._seen: set[str] = set()
        self._reported_at = time.monotonic()

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name not in self._seen and time.monotonic() - self._reported_at > _REPORT_EVERY_S:
            self._report()
            self._reported_at = time.monotonic()
        self._seen.add(name)
