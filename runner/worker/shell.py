"""Runs a line of the user's through a shell that does not hide a failure."""

from __future__ import annotations

import re
import shutil
import signal

from .refusals import UnusableError

_PIPE = r"(?<!\|)\|(?!\|)"
# How a program such as `yes` ends once its reader has had enough. It is no failure, and Python ignores that signal.
_SIGPIPE_STATUS = 128 + signal.SIGPIPE
# Stops at the first failure as `-e` does, but goes on after SIGPIPE.
_STOP_ON_FAILURE = (
    'trap \'for qualify_status in $? "${PIPESTATUS[@]}"; do '
    f"case $qualify_status in 0|{_SIGPIPE_STATUS}) ;; *) exit $qualify_status;; esac; done' ERR"
)


def arguments(line: str) -> list[str]:
    """Left to itself, a shell gives the status of its last program, such as `tee`, whatever became of the job."""
    if not re.search(_PIPE, line):
        return ["/bin/sh", "-e", "-c", line]
    if not shutil.which("bash"):
        raise UnusableError("the command has a pipe, which could hide a failure. Install bash, or drop the pipe.")
    return ["bash", "--posix", "-o", "errtrace", "-o", "pipefail", "-c", f"{_STOP_ON_FAILURE}; {line}"]


def succeeded(line: str, status: int) -> bool:
    if status != _SIGPIPE_STATUS or not re.search(_PIPE, line):
        return status == 0
    if re.search(f"{_PIPE}[^;\n]*&&", line):
        raise UnusableError(
            "a program before a pipe ended by SIGPIPE, which skips the step after `&&`. Write `;` in place of `&&`."
        )
    return True
