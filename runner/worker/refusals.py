"""The two ways in which a task declines to run. Neither is a fault of the libraries under test."""


class UnsupportedError(Exception):
    """This stack cannot do what the cell asks on this hardware."""


class UnusableError(Exception):
    """The stack or an input is not what the user asked for. The message names the cure."""
