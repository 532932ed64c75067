"""The errors of reading a log."""


class LogError(Exception):
    """A log cannot be read. The message names the cause and the cure."""


class NoLossError(LogError):
    """The file holds no training loss. In a folder, such a file is simply not the log."""
