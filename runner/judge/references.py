"""Finds what a cell is measured against: a reference on each stack, and the bands from one stack's repeats."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from runner.config.record import digest
from runner.judge import noise
from runner.judge.logs import non_finite
from runner.judge.logs.coverage import COMPARED_LOGS
from runner.judge.logs.repeats import Repeats
from runner.judge.noise import Band
from runner.judge.probed import bands as probe_bands
from runner.judge.probed import records
from runner.judge.probed.bands import ProbeBands
from runner.plan.cells import Cell, Plan
from runner.store.attempt import Attempt, Evidence

Kind = Literal["reference", "control"]
REPEATS = 4
FUSED_REPEAT = 1  # the one with the cells' fused attention, which rounds in ways of its own
WIDER_REPEAT = REPEATS  # the one in higher precision
_FEWEST_REPEATS = 3  # one may be beyond the stack, such as fp64 for a kernel that has none
_TOO_NOISY = 0.2  # a band on the first loss that would let nearly anything through
_MAY_STOP_SHORT = "every run of the baseline aborted, maybe before its last step; end it with destroy_process_group()"
_UNSEEDED = "the baseline's own runs disagree too widely to judge by; fix the job's seed, or set bands.loss"


@dataclass(frozen=True)
class ReferenceKey:
    """One reference run, which every stack makes for itself."""

    kind: Kind
    reference_group: str
    skipped_steps: tuple[int, ...] = ()

    def task(self, repeat: int = 0) -> str:
        """The name of its task, or of that of a repeat."""
        parts = [self.kind, self.reference_group]
        if self.skipped_steps:
            skips = "_".join(map(str, self.skipped_steps))
            parts.append(f"skip{skips if len(skips) < 24 else digest(skips)}")
        if repeat:
            parts.append(f"repeat{repeat}")
        return ".".join(parts)


@dataclass(frozen=True)
class MeasuredBands:
    """The bands of one reference, or why it has none."""

    by_measure: dict[str, Band]
    problem: str | None = None  # why there are none
    repeats: Repeats | None = None  # of a log, whose bands depend on both of the runs that are compared
    of_probes: ProbeBands | None = None  # of a command's probes
    too_wide: str | None = None  # why they serve only if the user sets the band on the loss
    too_narrow: str | None = None  # why a value that is a little outside them may still be right
    reference: Attempt | None = None  # the run whose tensors they are named for


def skipped_steps(cell: Cell, attempt: Attempt) -> tuple[int, ...]:
    """The steps that fp16 skipped while its loss scale settled. In other precisions a skipped step is a finding."""
    if cell.axes["precision"] != "fp16":
        return ()
    return tuple(step for step, applied in attempt.series("applied").items() if not applied)


def first_loss_not_finite(attempt: Attempt) -> int | None:
    """The first step whose loss is NaN or infinite."""
    loss = attempt.traces.get("loss")
    if loss is None or (is_finite := np.isfinite(loss.sizes[:, 0])).all():
        return None
    return loss.steps[int(is_finite.argmin())]


def is_sound(attempt: Attempt | None) -> bool:
    """Whether an attempt can serve as a reference: it finished, recorded enough, and is finite throughout."""
    if attempt is None or attempt.status != "ok":
        return False
    if probed := records.of(attempt):  # which needs no log
        return records.is_finite(probed) and ("loss" not in attempt.traces or non_finite.is_sound(attempt))
    if attempt.facts.get("logged"):
        return non_finite.is_sound(attempt)
    if not ({"loss", "update"} <= set(attempt.traces) or "initialised" in attempt.traces):
        return False
    return all(np.isfinite(trace.values).all() for trace in attempt.traces.values())


class References:
    """Finds each cell's reference among a run's attempts, and measures its bands once."""

    def __init__(self, evidence: Evidence, stacks: list[str], plan: Plan | None = None) -> None:
        """`stacks` has their names, the baseline's first."""
        self._evidence = evidence
        self._stacks = stacks
        self._cells_used_as_controls = plan.cells_used_as_controls() if plan else {}
        self.steps_asked = plan.steps_to_log if plan else None
        self.repeats = REPEATS if plan is None or plan.control_repeats is None else plan.control_repeats
        self.bands = functools.cache(self._measure_bands)

    def key_of(self, cell: Cell, attempt: Attempt) -> ReferenceKey:
        """The reference of that attempt, of whichever kind the run made. A control cannot be told to skip steps."""
        control = ReferenceKey("control", cell.reference_group)
        if cell.reference_group in self._cells_used_as_controls or self._evidence.of(self._stacks[0], control.task()):
            return control
        return ReferenceKey("reference", cell.reference_group, skipped_steps(cell, attempt))

    def reference(self, stack: str, key: ReferenceKey) -> Attempt | None:
        """That stack's run of the reference, if one has ended."""
        return self._evidence.first_ended(stack, self._cells_used_as_controls.get(key.reference_group) or key.task())

    def is_the_control(self, cell: Cell) -> bool:
        """Whether the cell is its own group's control, and so is compared with the baseline's run of it."""
        return self._cells_used_as_controls.get(cell.reference_group) == cell.id

    def repeats_of(self, cell: Cell) -> list[Attempt]:
        """The baseline's further runs of a cell that is a control."""
        if not self.is_the_control(cell):
            return []
        key = ReferenceKey("control", cell.reference_group)
        tasks = [key.task(number) for number in range(1, self.repeats + 1)]
        return [attempt for task in tasks for attempt in self._evidence.of("baseline", task)]

    def repeats_on(self, key: ReferenceKey) -> str | None:
        """The stack that runs the repeats: the baseline, unless its reference is known to be of no use."""
        for stack in self._stacks:
            reference = self.reference(stack, key)
            if reference is None or is_sound(reference):
                return stack
        return None

    def _measure_bands(self, key: ReferenceKey) -> MeasuredBands:
        stack = self.repeats_on(key)
        reference = self.reference(stack, key) if stack else None
        if stack is None or reference is None:
            return MeasuredBands({}, f"there is no sound {key.kind} to measure noise from")
        repeats = [self._evidence.first_ended(stack, key.task(number)) for number in range(1, self.repeats + 1)]
        sound = [repeat for repeat in repeats if repeat and is_sound(repeat) and same_inputs(repeat, reference)]
        is_a_log = bool(reference.facts.get("logged"))
        needed = self.repeats if is_a_log else _FEWEST_REPEATS
        if None in repeats or len(sound) < needed:
            return MeasuredBands({}, f"only {len(sound)} of the {key.kind}'s {self.repeats} repeats finished soundly")
        if is_a_log:
            return self._bands_of_a_command(reference, sound)

        fused = repeats[FUSED_REPEAT - 1]
        if key.kind == "reference" and fused:
            others = [repeat for repeat in sound if repeat is not fused]
            if noise.starts_far_outside(noise.measure_bands(reference, others), fused, reference):
                sound = others  # a fault in that attention is no noise
        bands = _bands_of_probes(reference, sound)
        if "update" in bands and self._only_some_stacks_sketched(key):
            bands["update"] = noise.allow_for_sketches(bands["update"], reference.facts["elements"])
        if "loss" in bands and bands["loss"].size[0, 0] > _TOO_NOISY:
            return MeasuredBands({}, f"the {key.kind}'s own repeats disagree too widely to judge by; lower recipe.lr")
        wider = repeats[WIDER_REPEAT - 1]
        if wider and not any(repeat is wider for repeat in sound):
            why = wider.summary or "its values are not finite"
            return MeasuredBands(
                bands, reference=reference, too_narrow=f"the {key.kind}'s repeat in higher precision failed ({why})"
            )
        return MeasuredBands(bands, reference=reference)

    def _only_some_stacks_sketched(self, key: ReferenceKey) -> bool:
        """As when `compare` is given a run that was stored with exact sizes."""
        references = [self.reference(stack, key) for stack in self._stacks]
        return len({"sketched" in run.facts for run in references if run and "update" in run.traces}) > 1

    def _bands_of_a_command(self, reference: Attempt, repeats: list[Attempt]) -> MeasuredBands:
        have_logs = all("loss" in run.traces for run in (reference, *repeats))
        of_the_log = self._bands_of_a_log(reference, repeats) if have_logs else MeasuredBands({})
        probed = [records.of(run) for run in (reference, *repeats)]
        if None in probed:
            return of_the_log
        first, *others = filter(None, probed)
        of_probes = probe_bands.measure(first, others)
        # These repeats round differently on purpose, so it is for the probes to say whether the job is seeded.
        return replace(of_the_log, of_probes=of_probes, too_wide=of_the_log.too_wide if of_probes.unseeded else None)

    def _bands_of_a_log(self, reference: Attempt, repeats: list[Attempt]) -> MeasuredBands:
        all_aborted = all(run.facts.get("aborted_at_exit") for run in (reference, *repeats))
        if (
            all_aborted
            and not records.of(reference)
            and (self.steps_asked is None or reference.traces["loss"].steps[-1] < self.steps_asked)
        ):
            return MeasuredBands({}, _MAY_STOP_SHORT)
        of_the_log = Repeats(reference, repeats)
        # The repeats that are given to `compare` may differ on purpose. Those of a command are the same command.
        is_unseeded = repeats and reference.facts["inputs"] != COMPARED_LOGS and not of_the_log.start_alike
        return MeasuredBands({}, repeats=of_the_log, too_wide=_UNSEEDED if is_unseeded else None)


def _bands_of_probes(reference: Attempt, repeats: list[Attempt]) -> dict[str, Band]:
    bands = noise.allow_cancelled_gradients(noise.measure_bands(reference, repeats), reference, repeats)
    if reference.facts.get("precision", "fp32") != "fp32":
        bands = noise.allow_flips(bands, reference.facts["elements"])
    if unused := reference.facts.get("unused"):  # ZeRO decays such weights, where plain PyTorch passes them over
        bands["update"] = bands["update"].only_finite(set(unused))
    return bands


def same_inputs(first: Attempt, second: Attempt) -> bool:
    """Whether both read the same weights and batches."""
    return first.facts.get("inputs") is not None and first.facts.get("inputs") == second.facts.get("inputs")
