"""A line of the user's succeeds only if each of its steps ran, and none failed. These run a real shell."""

import subprocess

import pytest

from runner.worker.errors import UnusableError
from runner.worker.tasks import shell


def run(line):
    return subprocess.run(shell.arguments(line), capture_output=True, text=True)


@pytest.mark.parametrize(
    "line",
    [
        "yes | true && echo evaluated",
        "yes | true && echo evaluated; echo done",
        "yes | true \\\n  && echo evaluated",
        "yes | sh -c 'true; true' && echo evaluated",
        "{ yes | true; } && echo evaluated",
        "(yes | true && echo evaluated; echo done); echo done",
    ],
)
def test_a_step_that_sigpipe_skips_is_not_a_success(line):
    with pytest.raises(UnusableError, match="Write `;` in place of `&&`"):
        shell.succeeded(line, run(line).returncode)


@pytest.mark.parametrize(
    "line",
    [
        "yes | true; echo evaluated",
        "true && yes | true; echo evaluated",
        "echo | cat >/dev/null && echo evaluated",
        "false | cat || true; true && echo evaluated",
    ],
)
def test_a_healthy_line_with_a_pipe_runs_to_its_end(line):
    finished = run(line)
    assert finished.stdout == "evaluated\n"
    assert shell.succeeded(line, finished.returncode)


def test_a_failure_beside_sigpipe_is_still_a_failure():
    line = "sh -c 'exit 7' | yes | true; true && echo evaluated"
    assert run(line).returncode == 7
    assert not shell.succeeded(line, 7)
