"""The interface of a probe: its hooks, and what it is given to read and record with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from ...protocol.measures import Measure
from ...protocol.messages import RESUMED
from ..context import Context
from ..state.reader import StateReader

Fingerprints = dict[str, list[float]]  # by tensor name
_Summary = TypeVar("_Summary")


@dataclass(frozen=True)
class ProbeConfig:
    """All that the probes need to know of a training run."""

    last_step: int | None  # None where a user's job decides that
    enabled: bool = True  # if false, only the probes that cannot affect a step run
    steps_with_costs: int = 0  # the first so many have their memory and collectives counted. None has, in a reference
    checks_files: bool = False  # the job saves what it likes, and that is checked afterwards


class Probe:
    """Measures one aspect of training. Override the hooks that you need.

    Every rank has its own instance, and every rank must make the same calls on `self.state`, since most of them are
    collectives. Hooks run without autograd, and their time and collectives are not counted as the step's. A hook that
    raises switches its probe off and is reported; the training goes on.
    """

    name: ClassVar[str]  # shown in the report if the probe fails
    order: ClassVar[int] = 100  # lower runs first
    measures: ClassVar[Mapping[str, Measure]] = {}  # new measures that the judge is to compare, by name
    always_runs: ClassVar[bool] = False  # also where `ProbeConfig.enabled` is false

    state: StateReader  # set before `on_loaded`

    def __init__(self, context: Context, config: ProbeConfig) -> None:
        self.context = context
        self.config = config

    def on_loaded(self) -> None:
        """Fires once the model and optimizer are ready, and again after a checkpoint is loaded."""

    def on_step_begin(self) -> None:
        """Fires before the first forward pass of each optimizer step."""

    def before_update(self) -> None:
        """Fires once a step's gradients are complete, before they are applied.

        They are not clipped yet, except in a user's job without DeepSpeed, which clips them itself.
        """

    def on_step_end(self, step: int, applied: bool) -> None:
        """Fires after each optimizer step, counted from 1. `applied` is false where fp16 overflowed and skipped it."""

    def on_finish(self, step: int) -> None:
        """Fires after the last step, when a probe may use means that would have disturbed the training."""

    def before_resume(self) -> None:
        """Fires last in a run that other processes will resume. They can read what is left in `context.scratch`."""

    @property
    def is_resumed(self) -> bool:
        """Whether these processes continue from a checkpoint. Their measures are stored as `resumed_NAME`."""
        return self.context.phase > 1

    def record_values(self, step: int, **by_rule: dict[str, float]) -> None:
        """Records single numbers, as in `record_values(step, same={"lr.0": 1e-3})`.

        The keyword says how the ranks' values become one: `mean`, `most` (the maximum), `squares` (the root of their
        sum), or `same` (they must agree).
        """
        record_values(self.context, step, by_rule)

    def record_tensors(self, measure: str, step: int, fingerprints: Fingerprints) -> None:
        """Records the fingerprints of this rank's share of the tensors. Every rank must call it, even with none."""
        self.context.recorder.write(
            "tensors", measure=_stored_name(self.context, measure), step=step, tensors=fingerprints
        )

    def record_check(self, measure: str, step: int, broken: list[str]) -> None:
        """Records the tensors that break a rule. Every rank must call it, even with none."""
        self.context.recorder.write("check", measure=measure, step=step, broken=broken)

    def summarise(self, tensors: Iterator[Any | None], summary: Callable[[Any], _Summary]) -> dict[str, _Summary]:
        """By name, the `summary` of this rank's share of `tensors`, which has one or None for each parameter.

        Every rank takes part in gathering a tensor, but only one works on it. Each is let go before the next is read.
        """
        summaries = {}
        for index, (name, _) in enumerate(self.state.parameters()):
            tensor = next(tensors)
            if tensor is not None and self.context.owns(index):
                summaries[name] = summary(tensor)
            del tensor
            self.context.recorder.alive()
        return summaries


def record_values(context: Context, step: int, by_rule: Mapping[str, Mapping[str, float]]) -> None:
    """Writes one `values` record. See `Probe.record_values`."""
    stored = {}
    for rule, values in by_rule.items():
        stored[rule] = {_stored_name(context, name): value for name, value in values.items()}
    context.recorder.write("values", step=step, **stored)


def _stored_name(context: Context, measure: str) -> str:
    return RESUMED + measure if context.phase > 1 else measure
