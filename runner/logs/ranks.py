"""Makes one log of the logs of several ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .log import Curve, Log
from .repeated_steps import mean


def merged(of_ranks: Sequence[Log]) -> Log:
    """The first rank's log, with the series that only another has, and with `with_every_rank` applied."""
    training = _with_a_real_loss(of_ranks)
    first = training[0]
    for log in of_ranks:
        first = replace(
            first,
            curves=log.curves | first.curves,
            names=log.names | first.names,
            resolution=log.resolution | first.resolution,
        )
    return with_every_rank(first, of_ranks)


def with_every_rank(log: Log, of_ranks: Sequence[Log]) -> Log:
    """`log` is one rank's. A value that is not finite counts on any rank, and the ranks' mean loss is a curve too."""
    for name, curve in log.curves.items():
        if name in ("loss", "grad_norm") or name.startswith("eval_loss"):
            non_finite: dict[int, float] = {}
            for rank_log in of_ranks:
                if name in rank_log.curves:
                    non_finite |= rank_log.curves[name].non_finite()
            if non_finite:
                log = log.with_curve(name, Curve.of(curve.points() | non_finite))

    training = _with_a_real_loss(of_ranks)
    if len(training) < 2:
        return log
    losses = [rank_log.curves["loss"].points() for rank_log in training]
    shared = set(losses[0]).intersection(*losses) - log.curves["loss"].non_finite().keys()
    if not shared:
        return log
    means = Curve.of({step: mean([curve[step] for curve in losses]) for step in shared})
    resolution = max(rank_log.resolution["loss"] for rank_log in training)
    return replace(log.with_curve("mean_rank_loss", means), resolution=log.resolution | {"mean_rank_loss": resolution})


def _with_a_real_loss(of_ranks: Sequence[Log]) -> Sequence[Log]:
    """With pipeline parallelism, torchtitan prints a constant negative loss on all but the last stage."""

    def is_a_placeholder(losses: Sequence[float]) -> bool:
        return losses[0] < 0 and len(set(losses)) == 1

    return [log for log in of_ranks if not is_a_placeholder(log.curves["loss"].values)] or of_ranks
