"""Train, and evaluate halfway and at the end."""

from __future__ import annotations

from ...protocol.task_specs import TrainingSpec
from .. import drivers
from ..context import Context
from ..drivers.driver import AfterStep, Driver
from ..inputs.rows import Rows


def run(context: Context, spec: TrainingSpec, rows: Rows) -> None:
    """Runs this rank's part of the scenario."""
    driver = drivers.create(context, spec, rows)
    driver.start()
    train_and_evaluate(driver)


def train_and_evaluate(driver: Driver, also: AfterStep = lambda step: None) -> None:
    """Takes every step, evaluates halfway and at the end, and calls `also` after each step."""

    def after_step(step: int) -> None:
        if step in (driver.spec.steps // 2, driver.spec.steps) and not driver.spec.timed_steps:
            with driver.context.recorder.doing("evaluating"):
                driver.observer.loss("eval_loss", step, driver.evaluate())
        also(step)

    driver.train(after_step)
    driver.observer.finished()
