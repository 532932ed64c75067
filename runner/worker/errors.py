"""The ways in which a task ends by its own word, and not by an error in the libraries under test."""


class UnsupportedError(Exception):
    """This stack cannot do what the cell asks on this hardware."""


class UnusableError(Exception):
    """The stack or an input is not what the user asked for. The message names the cure."""


class CommandError(Exception):
    """The user's command failed."""

    def __init__(self, message: str, output: str, from_outside: bool) -> None:
        super().__init__(message)
        self.output, self.from_outside = output, from_outside
