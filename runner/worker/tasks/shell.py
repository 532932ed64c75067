"""Runs a line of the user's through a shell that does not hide a failure."""

from __future__ import annotations

import re
import shutil
import signal

from ..errors import UnusableError

_PIPE = r"(?<!\|)\|(?!\|)"
# How a program such as `yes` ends once its reader has had enough. It is no failure, and Python ignores that signal.
_SIGPIPE_STATUS = 128 + signal.SIGPIPE
_EXIT_IF_A_PROGRAM_FAILED = (
    'for qualify_status in $? "${PIPESTATUS[@]}"; do '
    f"case $qualify_status in 0|{_SIGPIPE_STATUS}) ;; *) exit $qualify_status;; esac; done"
)
# Stops at the first failure as `-e` does, but goes on after SIGPIPE.
_STOP_ON_FAILURE = f"trap '{_EXIT_IF_A_PROGRAM_FAILED}' ERR"
# The ERR trap does not run to the left of `&&`. The DEBUG trap runs before every step.
_STOP_ON_SIGPIPE = (
    "set -o functrace; "
    f"trap 'case $? in {_SIGPIPE_STATUS}) {_EXIT_IF_A_PROGRAM_FAILED}; exit {_SIGPIPE_STATUS};; esac' DEBUG"
)


def arguments(line: str) -> list[str]:
    """The shell command that runs the line.

    Left to itself, a shell gives the status of its last program, such as `tee`, whatever became of the job.
    """
    if not re.search(_PIPE, line):
        return ["/bin/sh", "-e", "-c", line]
    if not shutil.which("bash"):
        raise UnusableError("the command has a pipe, which could hide a failure. Install bash, or drop the pipe.")
    traps = f"{_STOP_ON_FAILURE}; {_STOP_ON_SIGPIPE}" if _sigpipe_can_skip_a_step(line) else _STOP_ON_FAILURE
    return ["bash", "--posix", "-o", "errtrace", "-o", "pipefail", "-c", f"{traps}; {line}"]


def succeeded(line: str, status: int) -> bool:
    """Whether the line ran in full. Raises `UnusableError` if its exit status cannot tell."""
    if status != _SIGPIPE_STATUS or not re.search(_PIPE, line):
        return status == 0
    if _sigpipe_can_skip_a_step(line):
        raise UnusableError(
            "a program before a pipe ended by SIGPIPE, which can skip a step after `&&`. Write `;` in place of `&&`."
        )
    return True


def _sigpipe_can_skip_a_step(line: str) -> bool:
    """Any `&&` after a pipe counts, since quotes, groups and continued lines hide where the pipe ends."""
    return re.search(f"{_PIPE}.*&&", line, re.DOTALL) is not None
