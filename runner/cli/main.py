"""The command line: picks the verb, and turns whatever happens into an exit status."""

from __future__ import annotations

import atexit
import contextlib
import errno
import gc
import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from runner.cli.arguments import parse
from runner.cli.arguments import program as program
from runner.errors import BAD_USAGE, MachineError, UsageError

UNDECIDED = 3


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status. docs/reference.md lists those."""
    # Searching the libraries' own objects for garbage, as they load and at the exit, is a fifth of a short command.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    for interruption in (signal.SIGINT, signal.SIGTERM):
        signal.signal(interruption, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale lacks must not cost the verdict
    try:
        verb, options = parse(list(sys.argv[1:] if arguments is None else arguments))
        _set_up_logging()
        status: int = import_module(f"runner.cli.{verb}").main(options)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_USAGE
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return UNDECIDED
    except BrokenPipeError:
        return UNDECIDED
    except Exception as error:
        with contextlib.suppress(OSError):  # standard error may be on the disk that is full
            print(_describe(error), file=sys.stderr)
        return UNDECIDED
    return status


def _describe(error: Exception) -> str:
    full = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT)]
    if isinstance(error, OSError) and any(words in str(error) for words in full):  # shutil and pyarrow drop the errno
        return f"error: The disk is full ({error!s:.300}). Finished work is kept. Make room, and repeat the command."
    if isinstance(error, MachineError):
        return f"error: {error}"
    return f"{traceback.format_exc()}The runner itself failed, which says nothing about either stack."


def _set_up_logging() -> None:
    from runner.cli.console import StderrHandler

    logger = logging.getLogger("runner")
    logger.handlers = [StderrHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
