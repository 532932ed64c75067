"""What a timed run is told of the other stacks' runs, with which it takes its steps in turn."""

from __future__ import annotations

from dataclasses import dataclass

LOADED_FILE = "loaded"  # in an attempt's folder. It waits for its first turn, so the next run may start


@dataclass(frozen=True)
class Interleaving:
    """The first of the runs gives each of the others its turn."""

    token: str  # that of the first run's attempt. It names the sockets
    folders: list[str]  # of all the runs' attempts, in the order of their turns
    place: int  # of this run among them
    steps_a_turn: int = 1
