"""Train, and evaluate halfway and at the end."""

from __future__ import annotations

from .. import drivers
from ..context import Context
from ..drivers.driver import Driver
from ..inputs.rows import Rows
from ..protocol import Training


def run(context: Context, spec: Training, rows: Rows) -> None:
    train_and_evaluate(drivers.find(spec.driver)(context, spec, rows))


def train_and_evaluate(driver: Driver) -> None:
    def after_step(step: int) -> None:
        if step in (driver.spec.steps // 2, driver.spec.steps):
            driver.watcher.evaluated("eval_loss", step, driver.evaluate())

    driver.train(after_step)
    driver.watcher.finished()
