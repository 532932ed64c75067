"""Finds the first wrong point of a traced run, and says which module and phase it is the fault of."""

from __future__ import annotations

import math

from runner.formatting import count, percent
from runner.judge.findings import first_few_names
from runner.judge.location import distances
from runner.judge.location.distances import Distance, StepDistances
from runner.judge.location.traced_runs import TracedRuns
from runner.judge.verdict import CellVerdict, Finding, Location, Phase
from runner.protocol.module_points import ModulePoint
from runner.store.attempt import Evidence

# A wrong value is that phase's own fault only if the phase before it was seen to be right.
_PHASE_BEFORE: dict[Phase, Phase] = {"backward": "forward", "reduction": "backward", "update": "reduction"}
_SAME_FACTOR_WITHIN = 0.02
_ALL_RIGHT = (
    "Run again with hooks, every module is within the noise up to step {step}. So the fault is too small to place, "
    "lies outside the training steps, or does not repeat."
)
_NOT_COMPARED = "Hooks could not tell where it first goes wrong, since {why}."
_UNSEEN = _NOT_COMPARED.format(why="the modules are compiled or split, or their batches differ in size")


def compare(runs: TracedRuns, evidence: Evidence) -> list[StepDistances] | None:
    """None until all three runs have ended."""
    failing, expected, noisy = (run.attempt(evidence) for run in (runs.failing, runs.expected, runs.noisy))
    if failing is None or expected is None or noisy is None:
        return None
    return distances.between(failing, expected, noisy, runs.failing.resumes)


def add(judged: CellVerdict, runs: TracedRuns, evidence: Evidence) -> CellVerdict:
    """Gives the cell's first finding its location, or the cell a note on why it has none."""
    steps = compare(runs, evidence)
    if steps is None or judged.lead is None:
        return judged
    steps = [step for step in steps if step.step <= judged.lead.step]
    for step in steps:
        first = next((distance for distance in step.distances if distance.excess > 1), None)
        if first is None:
            continue
        if first.point.kind == "weight":
            step, first = _its_update(steps, step, first)
        if not step.unseen.isdisjoint({first.phase, _PHASE_BEFORE.get(first.phase)}):
            return judged.with_note(_UNSEEN)
        return judged.with_lead(location=_location(step, first, runs, is_first_step=step is steps[0]))
    if not steps:
        return judged.with_note(_NOT_COMPARED.format(why=f"attempts/*/traced.* recorded no step of {judged.id}"))
    if all("forward" in step.unseen for step in steps):
        return judged.with_note(_UNSEEN)
    return judged.with_note(_ALL_RIGHT.format(step=steps[-1].step))


def of_saved_weights(finding: Finding) -> Location | None:
    """The check of the saved files has named the tensors already, and the training before it was right."""
    if finding.signal != "export" or not finding.tensors:
        return None
    module = finding.tensors[0].rpartition(".")[0]
    summary = f"Step {finding.step}, save: the first wrong weight in the saved files is that of {_name(module)}."
    return Location(step=finding.step, phase="save", module=module, ranks=[], summary=summary)


def _its_update(steps: list[StepDistances], step: StepDistances, weight: Distance) -> tuple[StepDistances, Distance]:
    """A weight in use may be wrong only because updates, each inside its band, have moved its master.

    Returns the furthest of those if so, and otherwise what it was given.
    """
    updates = [
        (earlier, distance)
        for earlier in steps
        for distance in earlier.distances
        if earlier.step < step.step and distance.point == ModulePoint("updated", weight.point.name)
    ]
    if sum(distance.apart for _, distance in updates) < weight.apart / 2:
        return step, weight
    return max(updates, key=lambda update: update[1].excess)


def _location(step: StepDistances, first: Distance, runs: TracedRuns, is_first_step: bool) -> Location:
    when = f"Step {step.step}"
    phase = first.phase
    if phase in ("forward", "backward"):
        module, claim = _in_a_pass(step, first)
    else:
        # These come in no order, so the furthest stands for all.
        of_the_phase = [distance for distance in step.distances if distance.phase == phase]
        wrong = [distance for distance in of_the_phase if distance.excess > 1] or [first]
        first = max(wrong, key=lambda distance: distance.relative)
        module = first.point.module
        claim = _of_weights(first, wrong, of_the_phase)
        if phase == "loading" and not is_first_step:
            when, phase = f"Before step {step.step}", "update"
            claim = f"the steps that were not traced have left wrong weights in {_name(module)}"
        elif phase == "reduction" and _comes_from_the_loss(step, wrong, runs):
            phase, module = "backward", ""
            claim = f"the gradient of the loss is scaled by {step.backward_scale:.3g} before it reaches any module"
    if runs.failing.resumes:
        when += ", after resuming"
    summary = f"{when}, {phase}: {claim}{_on_ranks(first.ranks)}. {_how_far(first, runs)}"
    return Location(step=step.step, phase=phase, module=module, ranks=list(first.ranks), summary=summary)


def _in_a_pass(step: StepDistances, first: Distance) -> tuple[str, str]:
    """The module at fault, and what it does wrong. What lies between two modules is the work of the one above them."""
    point = first.point
    name = _name(point.module)
    if point.kind == "weight":
        usual = "the loaded one" if step.step == 1 else "the optimizer's"
        its_output = ModulePoint("output", point.module)
        if any(distance.point == its_output and distance.excess > 1 for distance in step.distances):
            return point.module, f"the first wrong output is that of {name}, whose gathered weight differs from {usual}"
        return point.module, f"the gathered weight of {name} differs from {usual}"
    if point.kind == "input" and first is next(distance for distance in step.distances if distance.phase == "forward"):
        return "", "the model is given another batch"
    caller = _caller(point.module, step)
    if point.kind == "input":
        return caller, f"{_name(caller)} computes a wrong input for {name} from right values"
    if point.kind == "output_gradient":
        return caller, f"{_name(caller)} passes a wrong gradient back to {name}"
    claims = {
        "output": f"the first wrong output is that of {name}",
        "loss": "every module's output is right, but the loss is wrong",
        "weight_gradient": f"the first wrong gradient is the one that {name} computes for its weights",
        "input_gradient": f"the first wrong gradient is the one that {name} passes back",
    }
    return point.module, claims[point.kind]


def _of_weights(worst: Distance, wrong: list[Distance], compared: list[Distance]) -> str:
    modules = {distance.point.module for distance in wrong}
    name = _name(worst.point.module)
    if len(modules) > 1:
        total = len({distance.point.module for distance in compared})
        name = f"{len(modules)} of {count(total, 'module')} (the worst is {name})"
    claims = {
        "loading": f"the loaded weights are wrong in {name}",
        "reduction": f"each rank computes the right gradients, but the reduced ones are wrong in {name}",
        "update": f"the gradients are right, but the update is wrong in {name}",
    }
    return claims[worst.phase]


def _comes_from_the_loss(step: StepDistances, wrong: list[Distance], runs: TracedRuns) -> bool:
    """Whether the gradients are off by the factor that they had from the start. The reference has another scale."""
    if runs.expected.reference or runs.failing.resumes:
        return False
    scale = step.backward_scale
    return all(abs(distance.factor - scale) < _SAME_FACTOR_WITHIN * abs(scale - 1) for distance in wrong)


def _caller(module: str, step: StepDistances) -> str:
    """The nearest module above it that is called, which a list of layers is not."""
    called = {distance.point.module for distance in step.distances if distance.phase == "forward"}
    caller = module.rpartition(".")[0]
    while caller and caller not in called:
        caller = caller.rpartition(".")[0]
    return caller


def _how_far(distance: Distance, runs: TracedRuns) -> str:
    if not math.isfinite(distance.relative):
        return "The value is not finite."
    if distance.factor == 0:
        return "The value is zero."
    if distance.relative > 1e6:
        return f"The value is zero in {runs.against}."
    return f"The value differs from {runs.against}'s by about {percent(distance.relative)}."


def _on_ranks(ranks: tuple[int, ...]) -> str:
    if not ranks:
        return ""
    return f" on {'ranks' if ranks[1:] else 'rank'} {first_few_names([str(rank) for rank in ranks])}"


def _name(module: str) -> str:
    return module or "the model"
