"""DeepSpeed's monitors number their values by the samples seen, and not by the step."""

from __future__ import annotations

import math
from array import array
from dataclasses import replace

from .log import Curve, Log

PREFIX = "Train/Samples/"


def in_steps(log: Log) -> Log:
    """A monitor's log, numbered by step. Any other is returned as it is."""
    if PREFIX not in log.names["loss"] or log.counted:
        return log
    of_the_monitor = {name: curve for name, curve in log.curves.items() if PREFIX in log.names.get(name, PREFIX)}
    batch = math.gcd(*(samples for curve in of_the_monitor.values() for samples in curve.steps)) or 1
    # The engine writes the loss before it counts the step's samples, and the pipeline engine afterwards.
    first = log.steps[0]
    loss_is_early = first == 0 or ("lr" in of_the_monitor and of_the_monitor["lr"].steps[0] == first + batch)
    curves = dict(log.curves)
    for name, curve in of_the_monitor.items():
        shift = 1 if name == "loss" and loss_is_early else 0
        curves[name] = Curve(array("q", (samples // batch + shift for samples in curve.steps)), curve.values)
    return replace(log, curves=curves).with_note(f"A log counts samples, which are read as {batch:,} to a step.")
