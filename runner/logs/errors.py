"""The errors of reading a log."""

from __future__ import annotations

HOW_TO_LOG = "Log the loss to trainer_state.json, TensorBoard, JSON Lines or CSV, or give a pattern for printed lines"


class LogError(Exception):
    """A log cannot be read. The message names the cause and the cure."""


class NoLossError(LogError):
    """The file holds no training loss. In a folder, such a file is simply not the log."""

    names_series = False  # its message lists what the file does hold

    @classmethod
    def among(cls, names: list[str], setting: str) -> NoLossError:
        """For a file that has series of these names. `setting` is what the user types to pick one."""
        if not names:
            return cls(f"no training loss was found in it, and no other series. {HOW_TO_LOG}")
        shown = ", ".join(name[:60] for name in names)
        error = cls(f"no training loss was found in it. Its series are: {shown}. Pick one with {setting}.loss=NAME")
        error.names_series = True
        return error
