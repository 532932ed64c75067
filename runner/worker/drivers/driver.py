"""What a scenario can ask of any driver."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from ..context import Context
from ..inputs.rows import Rows
from ..protocol import Training
from ..signals.watcher import Watcher


class Driver(ABC):
    """Building one loads the model and sets up its optimizer."""

    watcher: Watcher

    def __init__(self, context: Context, spec: Training, rows: Rows) -> None:
        self.context, self.spec, self.rows = context, spec, rows

    @abstractmethod
    def train(self, after_step: Callable[[int], None]) -> None:
        """Takes every step, and reports each to the watcher."""

    @abstractmethod
    def evaluate(self) -> float:
        """This rank's loss on its share of the held-out rows."""
