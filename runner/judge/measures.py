"""What each recorded measure means to the judge.

These are the built-in ones. A probe can declare more, and its attempts then carry them in their records.
"""

from __future__ import annotations

from dataclasses import replace

from runner.protocol.measures import Measure
from runner.protocol.messages import RESUMED
from runner.store.attempt import Attempt

# Among findings that begin at the same step, one that stands earlier here is taken as the better explanation.
MEASURES: dict[str, Measure] = {
    "weights": Measure("weights", "The loaded weights"),
    "initial_loss": Measure("loss", "Loss before training", pooled_with="loss", lossy_band=0.02),
    "initialised": Measure("init", "The sizes of freshly initialised weights", least_band=0.3),
    "frozen_loss": Measure("loss", "The frozen model's loss", pooled_with="loss", lossy_band=0.02),
    "applied": Measure("applied", "The count of updates applied", exact=True),
    "lr": Measure("lr", "The learning rate", exact=True),
    "beta1": Measure("optimizer", "Adam's beta1", exact=True),
    "beta2": Measure("optimizer", "Adam's beta2", exact=True),
    "eps": Measure("optimizer", "Adam's epsilon", exact=True),
    "weight_decay": Measure("optimizer", "Weight decay", exact=True),
    "loss": Measure("loss", "Loss", lossy_band=0.02),
    "mean_rank_loss": Measure("loss", "The mean of the losses that the ranks print", lossy_band=0.02),
    "grad_norm": Measure("grad_norm", "Gradient norm", lossy_band=0.15),
    "measured_grad_norm": Measure("grad_norm", "Gradient norm, measured from the gradients,", lossy_band=0.15),
    "optimizer_steps": Measure("optimizer", "The optimizer's count of steps", exact=True),
    "gradients": Measure("gradients", "The first gradients", lossy_band=0.4),
    "update": Measure("update", "The updates", lossy_band=0.4),
    "second_moment": Measure("optimizer", "Adam's second moments", lossy_band=0.4),
    "eval_loss": Measure("loss", "Evaluation loss", pooled_with="loss", lossy_band=0.02),
    # Some versions round it to four places.
    "logged_loss": Measure("loss", "The loss that Trainer logs", against="loss", least_band=1e-3),
    "merged_loss": Measure("export", "Evaluation loss with the adapter merged", against="eval_loss"),
    "logits": Measure("generate", "The logits in generation", lossy_band=0.4),
}

# What must hold whatever the data. Each title is followed by the names for which it does not.
CHECKS: dict[str, Measure] = {
    "rank_values": Measure("replicas", "The ranks disagree on"),
    "replicas": Measure("replicas", "The ranks hold different values of"),
    "tied": Measure("tied", "The tie to the input embedding is broken for"),
    "live_weights": Measure("weights", "The weights in use lag the optimizer's master copy for"),
    "state_precision": Measure("optimizer", "Optimizer state is kept in half precision for"),
    "tokens": Measure("generate", "Greedy decoding takes another token than the reference, with no near tie, for"),
    "saved_model": Measure("export", "The saved model, loaded again, differs from the live weights in"),
    "zero_to_fp32": Measure("export", "What zero_to_fp32 wrote differs from the master weights in"),
}

# The signals that the judge raises without a measure of that name.
OTHER_SIGNALS = ("crash", "hang", "feature", "world_size", "resume", "setup", "data")
OF_COSTS = ("collectives", "memory", "transport", "step_time", "bandwidth")
_OF_MEASURES = [measure.signal for measure in (*MEASURES.values(), *CHECKS.values())]
SIGNALS = tuple(dict.fromkeys([*_OF_MEASURES, *OTHER_SIGNALS, *OF_COSTS]))

_BY_PRECEDENCE = ["feature", "crash", "hang", "world_size", *MEASURES, *CHECKS]


def find(name: str, *attempts: Attempt) -> Measure | None:
    """The measure of a trace, or None for one that is not judged. `attempts` may have declared it.

    An optimizer's settings are recorded for each parameter group, as `lr.0`, `lr.1` and so on.
    """
    before_resume = name.removeprefix(RESUMED)
    base_name = before_resume.partition(".")[0]
    measure = MEASURES.get(base_name) or _declared(base_name, attempts)
    if measure is None or before_resume == name:
        return measure
    if measure.against:
        return None
    title = f"After resuming, {measure.title[0].lower()}{measure.title[1:]}".replace("adam", "Adam")
    return replace(measure, signal="resume", title=title, against=before_resume)


def built_in(name: str) -> Measure:
    """The measure of a trace that is known to be in `MEASURES`, such as `loss` or `eval_loss.wiki`."""
    return MEASURES[name.partition(".")[0]]


def title(name: str, measure: Measure) -> str:
    """The measure's title, with the evaluation set or the parameter group that follows a dot in the name."""
    base_name, _, part = name.partition(".")
    if not part:
        return measure.title
    return f"{measure.title} on {part}" if base_name == "eval_loss" else f"{measure.title} of parameter group {part}"


def find_check(name: str, attempt: Attempt) -> Measure:
    """The measure of one of the attempt's checks. One that nothing declares still counts, under its own name."""
    return CHECKS.get(name) or _declared(name, (attempt,)) or Measure(name, f"The check {name} fails for")


def precedence(name: str) -> int:
    """Sorts the findings of one step, the best explanation first. Declared measures come last."""
    base_name = name.removeprefix(RESUMED).partition(".")[0]
    return _BY_PRECEDENCE.index(base_name) if base_name in _BY_PRECEDENCE else len(_BY_PRECEDENCE)


def _declared(name: str, attempts: tuple[Attempt, ...]) -> Measure | None:
    for attempt in attempts:
        if fields := attempt.facts.get("measures", {}).get(name):
            return Measure(**fields)
    return None
