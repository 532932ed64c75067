"""Whether a command's probes recorded enough to judge by, and at which steps two of its runs can be compared."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from runner.protocol.measures import FLOAT_INPUT, INTEGER_INPUT
from runner.store.attempt import Attempt

ESSENTIAL = ("loss", "weights", "gradients", "update")


def of(attempt: Attempt | None) -> Attempt | None:
    """What the probes recorded in that run of a command, if it is enough to judge by."""
    return attempt.probed if attempt and attempt.probed and why_none(attempt) is None else None


def why_none(attempt: Attempt) -> str | None:
    """Why the run cannot be judged by its probes, as the end of a sentence about them."""
    probed = attempt.probed
    if failure := attempt.facts.get("probe_notes", {}).get("failed"):
        return str(failure)
    if probed is None:
        return "they saw no torch optimizer take a step"
    if probed.status != "ok":
        return "a rank left before they had finished"
    lacking = [name for name in ESSENTIAL if name not in probed.traces]
    if not lacking:
        return None
    failures = [f"the {name} probe failed ({why})" for name, why in probed.failed_probes.items()]
    return failures[0] if failures else f"they recorded no {lacking[0]}, as where fp16 skips every step"


def trains_again(attempt: Attempt) -> bool:
    """Whether the command has a further training, which the probes did not follow."""
    return bool(attempt.measured.facts["other_trainings"] or attempt.facts.get("probe_notes", {}).get("trains_on"))


def is_finite(probed: Attempt) -> bool:
    """Whether all that a pass rests on is finite."""
    return all(np.isfinite(probed.traces[name].values).all() for name in ESSENTIAL)


def last_step(probed: Attempt) -> int:
    """The number of optimizer steps that the job took."""
    return probed.traces["loss"].steps[-1]


def up_to(probed: Attempt, step: int) -> Attempt:
    """Without what was recorded after that step."""
    traces = {}
    for name, trace in probed.traces.items():
        if steps := [number for number in trace.steps if number <= step]:
            traces[name] = trace.select(steps, trace.tensors)
    return replace(probed, traces=traces)


def skipped_steps(probed: Attempt) -> list[int]:
    """Those at which fp16 overflowed."""
    if probed.facts["precision"] != "fp16":
        return []
    return [step for step, applied in probed.series("applied").items() if not applied]


def first_other_skip(first: Attempt, second: Attempt) -> int | None:
    """The first step that fp16 skipped in only one of two runs."""
    return min(set(skipped_steps(first)) ^ set(skipped_steps(second)), default=None)


def shared_inputs(first: Attempt, second: Attempt, with_floats: bool) -> list[str]:
    """The measures that hold the hashes of the inputs which both runs gave their model."""
    kinds = (INTEGER_INPUT, FLOAT_INPUT) if with_floats else (INTEGER_INPUT,)
    return [name for name in first.traces if name.startswith(kinds) and name in second.traces]


def other_batches(first: Attempt, second: Attempt, with_floats: bool = False) -> dict[str, int]:
    """By input, the first step at which two runs had different data. Floats may differ by rounding alone."""
    first_steps = {}
    for name in shared_inputs(first, second, with_floats):
        hashes = second.series(name)
        steps = [step for step, value in first.series(name).items() if hashes.get(step, value) != value]
        if steps:
            first_steps[name.partition(".")[2]] = steps[0]
    return first_steps
