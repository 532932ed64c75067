"""What each recorded measure means to the judge. To add a signal, record it in the worker and name it here."""

from __future__ import annotations

from dataclasses import dataclass, replace

from runner.protocol.messages import RESUMED


@dataclass(frozen=True)
class Measure:
    signal: str  # the name in findings, bands and waivers; several measures can share one
    title: str
    exact: bool = False  # a setting or a count, which rounding cannot move
    pooled_with: str | None = None  # a measure of the same kind with more samples of the noise
    against: str | None = None  # a measure of the same attempt, where that is the yardstick and not the reference
    least_band: float = 0.0
    lossy_band: float | None = None  # the least relative band in a cell that quantises


# In the order of their worth as an explanation, among findings that begin at the same step.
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

# Those that the judge raises without a measure of that name.
OTHER_SIGNALS = ("crash", "hang", "feature", "world_size", "resume")
OF_COSTS = ("collectives", "memory", "transport", "step_time", "bandwidth")
SIGNALS = tuple(
    dict.fromkeys([*(one.signal for one in (*MEASURES.values(), *CHECKS.values())), *OTHER_SIGNALS, *OF_COSTS])
)


def find(name: str) -> Measure | None:
    """An optimizer's settings are recorded for each parameter group, as `lr.0`, `lr.1` and so on."""
    unbroken = name.removeprefix(RESUMED)
    measure = MEASURES.get(unbroken.partition(".")[0])
    if measure is None or unbroken == name:
        return measure
    if measure.against:
        return None
    title = f"After resuming, {measure.title[0].lower()}{measure.title[1:]}".replace("adam", "Adam")
    return replace(measure, signal="resume", title=title, against=unbroken)


def precedence(name: str) -> int:
    order = ["feature", "crash", "hang", "world_size", *MEASURES, *CHECKS]
    return order.index(name.removeprefix(RESUMED).partition(".")[0])
