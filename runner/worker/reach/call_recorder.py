"""Records which functions of the training code a rank calls."""

from __future__ import annotations

import contextlib
import cProfile
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType

from ...protocol.records import Recorder
from . import training_code

_STEPS_FOLLOWED = 6  # the profiler makes a tiny model's step a third slower, and later steps seldom call anything new
_running: list[cProfile.Profile] = []  # the one in use, if any, is in one of these
_paused: list[cProfile.Profile] = []


def step_begins(step: int) -> None:
    """Stops recording for a late step. What happens between steps, such as saving, is always recorded."""
    if step > _STEPS_FOLLOWED and _running:
        _paused.append(_running.pop())
        _paused[0].disable()


def step_ends() -> None:
    """Undoes `step_begins`."""
    if _paused:
        _running.append(_paused.pop())
        _running[0].enable()


@contextlib.contextmanager
def recorded_to(recorder: Recorder) -> Iterator[None]:
    """Writes a `reach` record, with the first line of each function by file, unless the block raises."""
    profile = cProfile.Profile(subcalls=False, builtins=False)
    _running.append(profile)
    with profile:
        yield
    _running.clear()
    _paused.clear()
    first_lines = defaultdict(set)
    for entry in profile.getstats():
        code = entry.code
        if not isinstance(code, CodeType) or code.co_name.startswith("<"):  # a comprehension, a lambda or a module
            continue
        if path := training_code.relative_path(code.co_filename):
            first_lines[path].add(code.co_firstlineno)
    recorder.write("reach", functions={path: sorted(lines) for path, lines in first_lines.items()})
