"""Runs a line of the user's through a shell that does not hide a failure."""

from __future__ import annotations

import re
import signal
import subprocess

from .refusals import UnusableError

_A_PIPE = re.compile(r"(?<!\|)\|(?!\|)")


def arguments(line: str) -> list[str]:
    """Left to itself, a shell gives the status of its last program, such as `tee`, whatever became of the job."""
    if not _A_PIPE.search(line):
        return ["/bin/sh", "-e", "-c", line]
    for shell in (["/bin/sh"], ["bash", "--posix"]):
        strict = [*shell, "-e", "-o", "pipefail", "-c"]
        if subprocess.run(["env", *strict, ":"], capture_output=True).returncode == 0:
            return [*strict, line]
    raise UnusableError("the command has a pipe, and no shell here has pipefail. Install bash, or drop the pipe.")


def succeeded(line: str, status: int) -> bool:
    """A program that feeds the job, such as `yes`, ends by SIGPIPE. Python ignores that signal."""
    return status == 0 or (status == 128 + signal.SIGPIPE and _A_PIPE.search(line) is not None)
