"""Two logs of one run agree, whichever steps each has logged and however it counts them."""

import numpy as np
import pytest

from runner.errors import UsageError
from tests.support.logs import between, judged, times, training

RUN = training(600)


def in_both_orders(first, second):
    return [judged(first, second).outcome, judged(second, first).outcome]


def as_trainer_logs_it(steps):
    """Each loss is the mean since the last line."""
    starts = [0, *steps[:-1]]
    means = [RUN["loss"][start:stop].mean() for start, stop in zip(starts, steps, strict=True)]
    return {"step": np.array(steps), "loss": np.array(means), "grad_norm": RUN["grad_norm"][np.array(steps) - 1]}


def as_lightning_logs_it(interval):
    run = training(600, interval=interval)
    return run | {"step": run["step"] - 1}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (as_trainer_logs_it(list(range(10, 601, 10))), as_trainer_logs_it([1, *range(10, 601, 10)])),
        (as_trainer_logs_it(list(range(10, 601, 10))), as_trainer_logs_it([1, *range(50, 601, 50)])),
        (as_trainer_logs_it(list(range(20, 601, 20))), as_trainer_logs_it(list(range(30, 601, 30)))),
        (as_trainer_logs_it(list(range(10, 601, 10))), RUN),
        (as_lightning_logs_it(50), as_lightning_logs_it(10)),
        (as_trainer_logs_it([1, *range(10, 601, 10)]), as_trainer_logs_it(list(range(50, 601, 50)))),
        (as_trainer_logs_it([1, *range(10, 601, 10)]), as_trainer_logs_it([1, *range(50, 601, 50)])),
        (as_lightning_logs_it(50), RUN),
        (as_lightning_logs_it(1), training(600, interval=25)),
        (as_lightning_logs_it(1), between(as_lightning_logs_it(1), 300, 600)),
        (RUN, between(RUN, 301, 600)),
    ],
)
def test_one_curve_logged_in_two_ways_passes_and_a_change_still_shows(first, second):
    assert in_both_orders(first, second) == ["pass", "pass"]
    assert in_both_orders(first, times(second, "loss", 1.03)) == ["regression", "regression"]


def test_a_finer_log_that_stops_short_is_undecided():
    assert judged(training(600, interval=50), between(RUN, 1, 420)).outcome == "incomplete"


def test_a_nan_between_the_shared_steps_counts():
    candidate = times(RUN, "loss", lambda step: np.where(step == 77, np.nan, 1))
    assert judged(training(600, interval=50), candidate).lead.step == 77


def test_logs_of_different_steps_are_refused():
    with pytest.raises(UsageError, match="no step in common"):
        judged(between(RUN, 1, 100), between(RUN, 200, 300))
