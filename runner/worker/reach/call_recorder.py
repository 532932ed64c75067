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
_profiles: list[cProfile.Profile] = []  # the one in use, if any


def step_begins(step: int) -> None:
    """Stops recording for a late step. What happens between steps, such as saving, is always recorded."""
    if step > _STEPS_FOLLOWED:
        for profile in _profiles:
            profile.disable()


def step_ends(step: int) -> None:
    """Undoes `step_begins`."""
    if step > _STEPS_FOLLOWED:
        for profile in _profiles:
            profile.enable()


@contextlib.contextmanager
def recorded_to(recorder: Recorder) -> Iterator[None]:
    """Writes a `reach` record, with the first line of each function by file, unless the block raises."""
    profile = cProfile.Profile(subcalls=False, builtins=False)
    _profiles.append(profile)
    with profile:
        yield
    _profiles.clear()
    first_lines = defaultdict(set)
    for entry in profile.getstats():
        code = entry.code
        if not isinstance(code, CodeType) or code.co_name.startswith("<"):  # a comprehension, a lambda or a module
            continue
        if path := training_code.relative_path(code.co_filename):
            first_lines[path].add(code.co_firstlineno)
    recorder.write("reach", functions={path: sorted(lines) for path, lines in first_lines.items()})
