"""The scenarios that `matrix.scenario` can name. Each is a module of that name in worker/scenarios/."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Scenario:
    """What the controller must know of a scenario."""

    reference: str  # the scenario that the reference runs, with plain PyTorch as its driver
    shows: tuple[str, ...] = ()  # measures without which a pass would mean nothing, beside those of training
    trains: bool = True
    second_phase: bool = False  # in fresh processes
    timed_as: str = "train"  # the scenario of its timed runs


SCENARIOS = {
    "train": Scenario("train"),
    "eval_first": Scenario("eval_first", ("initial_loss",)),
    "resume": Scenario("train", ("resumed_loss", "resumed_update"), second_phase=True),
    "export": Scenario("train", ("saved_model",), second_phase=True),
    "generate": Scenario("generate", ("logits", "tokens")),
    "init": Scenario("init", ("initialised",), trains=False),
    "two_models": Scenario("two_models", ("frozen_loss",)),
    "network": Scenario("train", timed_as="network"),
    "command": Scenario("command", ("loss",), trains=False),  # a kind of task of its own: see worker/tasks/command.py
}
