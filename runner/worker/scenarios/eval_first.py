"""Evaluate the loaded model before any training, then train."""

from __future__ import annotations

from ...protocol.task_specs import TrainingSpec
from .. import drivers
from ..context import Context
from ..inputs.rows import Rows
from .train import train_and_evaluate


def run(context: Context, spec: TrainingSpec, rows: Rows) -> None:
    """Runs this rank's part of the scenario."""
    driver = drivers.create(context, spec, rows)
    driver.start()
    with context.recorder.doing("evaluating before training"):
        driver.observer.loss("initial_loss", 1, driver.evaluate())
    train_and_evaluate(driver)
