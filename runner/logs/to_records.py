"""Stores a log's curves as a rank's records, so that the judge reads them as it does any others."""

from __future__ import annotations

from ..protocol.records import Recorder
from .log import Log


def write(log: Log, recorder: Recorder) -> None:
    """Writes what was assumed and what was left out, and then each curve."""
    recorder.write(
        "facts",
        assumed=log.notes,
        resolution=log.resolution,
        steps_counted=log.counted,
        log_format=log.format,
        may_drop_nans=log.may_drop_nans,
        logged_as=log.names,
        no_unit=log.no_unit,
        unjudged=log.unjudged,
    )
    for measure, curve in log.curves.items():
        recorder.write_curve(measure, curve.steps, curve.values)
