"""The errors that the worker raises on purpose, as opposed to those of the libraries under test."""

import contextlib
import textwrap
from collections.abc import Iterator

_LONGEST_QUOTE = 200


class UnsupportedError(Exception):
    """This stack cannot do what the cell asks on this hardware."""


class UnusableError(Exception):
    """The stack or an input is not what the user asked for. The message names the cure."""


class LibraryError(Exception):
    """Our own code has found a library at fault, as if that had crashed."""


class CommandError(Exception):
    """The user's command failed."""

    def __init__(self, message: str, output: str, from_outside: bool) -> None:
        super().__init__(message)
        self.output = output  # the end of what it printed
        self.from_outside = from_outside  # it was killed, which says nothing about the stack


def one_line(error: BaseException) -> str:
    """A library's error, short enough to quote within a sentence."""
    message = textwrap.shorten(str(error).rstrip(". \n"), _LONGEST_QUOTE, placeholder=" ...")
    return f"{type(error).__name__}: {message}"


@contextlib.contextmanager
def unusable_if_it_fails(problem: str, cure: str = "") -> Iterator[None]:
    """Turns an error in the block into an `UnusableError` that quotes it. A model fails with any kind of error."""
    try:
        yield
    except UnusableError:
        raise
    except Exception as error:
        raise UnusableError(f"{problem} ({one_line(error)}). {cure}".rstrip()) from error
