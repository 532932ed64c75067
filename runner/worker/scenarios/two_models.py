"""A frozen model beside the trained one, scoring each batch, as in preference training."""

from __future__ import annotations

from ...protocol.task_specs import TrainingSpec
from .. import drivers
from ..context import Context
from ..inputs.rows import Rows
from .train import train_and_evaluate


def run(context: Context, spec: TrainingSpec, rows: Rows) -> None:
    """Runs this rank's part of the scenario."""

    def score_the_next_batch(done: int) -> None:
        if done < spec.steps:
            with context.recorder.doing("running the frozen model"):
                driver.observer.loss("frozen_loss", done + 1, driver.mean_loss(frozen, rows.training(done + 1)))

    driver = drivers.create(context, spec, rows)
    frozen = driver.load_frozen()
    score_the_next_batch(0)
    driver.start()
    train_and_evaluate(driver, score_the_next_batch)
