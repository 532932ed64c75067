"""Made-up runs of a user's command, with what the probes record inside one."""

from dataclasses import replace

import numpy as np

from runner.judge.references import ReferenceKey
from runner.store.attempt import SCALAR, Attempt, Trace
from tests.support.fake_evidence import STEPS, TENSORS, Run, healthy

RAN = {
    "engine": "DeepSpeed",
    "zero_stage": 3,
    "offload": [],
    "hpz": 1,
    "world_size": 2,
    "precision": "fp32",
    "optimizer": "AdamW",
    "libraries": {"torch": "2.13.0"},
}


def curve(values, steps=STEPS):
    return Trace(tuple(steps), SCALAR, np.broadcast_to(np.array(values, float), len(steps)).reshape(-1, 1, 1))


def saved_tensor(checksum, shape=(4, 4), bits=23, value=1.0):
    return {
        "file": "model.safetensors",
        "shape": list(shape),
        "bits": bits,
        "checksum": checksum,
        "fingerprint": [value] * 17,
    }


def final_files():
    return {name: saved_tensor(number) for number, name in enumerate(TENSORS)}


def probed(seed=0, ran=RAN, saved=None, seconds=10.0, **traces):
    """A run that logs nothing. `saved` has the tensors of each folder, and `traces` replace the healthy ones."""
    inside = healthy(seed)
    usual = {
        "weights": Trace((1,), TENSORS, np.ones((1, len(TENSORS), 17))),
        "step_time": curve(0.1),
        "integer_input.input_ids": curve(STEPS),
        "peak_private_bytes": curve(5e8, [12]),
    }
    facts = {
        "ran": ran,
        "precision": ran["precision"],
        "elements": dict.fromkeys(TENSORS, 10**6),
        "other_trainings": 0,
        "has_copies": False,
        "final_weights": {name: [number] for number, name in enumerate(TENSORS)},
    }
    traces = {name.replace("__", "."): trace for name, trace in traces.items()}
    inside = replace(inside, facts=facts, traces=inside.traces | usual | traces)
    folders = {"{{output_dir}}": final_files()} if saved is None else saved
    of_the_command = unprobed(seconds).facts | {
        "saved": {name: {"tensors": tensors, "unreadable": {}} for name, tensors in folders.items()}
    }
    return Attempt("", "", 1, "ok", facts=of_the_command, probed=inside)


def unprobed(seconds=10.0, **facts):
    usual = {"inputs": "the command's own", "logged": True, "no_metrics": "no log", "command_seconds": seconds}
    return Attempt("", "", 1, "ok", facts=usual | facts)


def changed(attempt, change, *arguments, **options):
    """Applies a function of fake_evidence to what the probes recorded."""
    return replace(attempt, probed=change(attempt.probed, *arguments, **options))


class CommandRun(Run):
    """Each run is `make(seed)` until `set` says otherwise."""

    def __init__(self, *arguments, make=probed):
        super().__init__("command=train {{ds_config}}", *(arguments or ["matrix.zero_stage=3"]))
        self.attempts = {}
        for cell in self.plan.cells:
            self.set("baseline", make(0), task=cell.id).set("candidate", make(7), task=cell.id)
            for repeat in range(1, self.plan.command.repeats + 1):
                self.set("baseline", make(repeat), task=ReferenceKey("control", cell.reference_group).task(repeat))

    def repeat(self, number=1):
        return ReferenceKey("control", self.plan.cells[0].reference_group).task(number)

    def set(self, stack, *attempts, task=None):
        task = task or self.plan.cells[0].id
        super().set(stack, *attempts, task=task)
        self.attempts[stack, task] = [
            replace(run, probed=run.probed and replace(run.probed, stack=stack, task=task, number=run.number))
            for run in self.attempts[stack, task]
        ]
        return self
