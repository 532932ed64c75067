"""Runs a container tool, and turns its failure into the user's terms."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping, Sequence

from runner.config.secrets import without_credentials
from runner.errors import UsageError

_LINES_SHOWN = 12


def attempt(command: Sequence[str], environment: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Run a tool and return its result, even if it fails. Raises UsageError if it is not installed."""
    try:
        return subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace"
        )
    except FileNotFoundError:
        raise UsageError(
            f"{command[0]} is not on this machine's PATH. Install it, load its module, or choose another under "
            "site.containers."
        ) from None


def call(command: Sequence[str], failure: str, environment: Mapping[str, str] | None = None) -> str:
    """Run a tool and return its output. If it fails, raise UsageError with `failure` and its last lines."""
    result = attempt(command, environment)
    if result.returncode:
        lines = [line for line in (result.stdout + result.stderr).splitlines() if line.strip()]
        program = next(word for word in command if word != "env" and "=" not in word)
        raise UsageError(without_credentials("\n  ".join([f"{failure} {program} said:", *lines[-_LINES_SHOWN:]])))
    return result.stdout.strip()
