"""The errors that the worker raises on purpose, as opposed to those of the libraries under test."""


class UnsupportedError(Exception):
    """This stack cannot do what the cell asks on this hardware."""


class UnusableError(Exception):
    """The stack or an input is not what the user asked for. The message names the cure."""


class CommandError(Exception):
    """The user's command failed."""

    def __init__(self, message: str, output: str, from_outside: bool) -> None:
        super().__init__(message)
        self.output = output  # the end of what it printed
        self.from_outside = from_outside  # it was killed, which says nothing about the stack
