"""Made-up evidence, for the judge's rules. Noise is a millionth of each value, so a band is a few times that."""

from dataclasses import replace

import numpy as np

from runner.judge.judge import Criteria, judge
from runner.judge.references import REPEATS, ReferenceKey
from runner.plan import request
from runner.store.attempt import SCALAR, Attempt, Check, Evidence, Trace
from runner.store.manifest import Lock, Manifest, Stack

TENSORS = ("embed.weight", "mlp.weight", "norm.weight")
STEPS = tuple(range(1, 13))


def healthy(seed=0, noise=1e-6):
    fixed, rounding = np.random.default_rng(0), np.random.default_rng(seed + 1)

    def noisy(values):
        return values * (1 + noise * rounding.uniform(-1, 1, np.shape(values)))

    def curve(values):
        return Trace(STEPS, SCALAR, np.reshape(values, (-1, 1, 1)).astype(float))

    def tensors(*steps):
        return Trace(steps, TENSORS, noisy(np.abs(fixed.normal(1, 0.3, (len(steps), len(TENSORS), 17)))))

    traces = {
        "loss": curve(noisy(np.linspace(2, 1, 12))),
        "grad_norm": curve(noisy(np.linspace(3, 2, 12))),
        "measured_grad_norm": curve(noisy(np.linspace(3, 2, 12))),
        "lr.0": curve(np.full(12, 1e-3)),
        "applied": curve(np.ones(12)),
        "gradients": tensors(1),
        "update": tensors(4, 8, 12),
    }
    checks = {name: Check(12, ()) for name in ("rank_values", "replicas", "tied", "live_weights")}
    return Attempt("", "", 1, "ok", facts={"inputs": "same", "tokens_per_step": 512}, traces=traces, checks=checks)


def scaled(attempt, factor, *names, steps=STEPS, tensor=None):
    traces = dict(attempt.traces)
    for name in names:
        trace, values = traces[name], traces[name].values.copy()
        rows = [row for row, step in enumerate(trace.steps) if step in steps]
        values[rows, slice(None) if tensor is None else trace.tensors.index(tensor)] *= factor
        traces[name] = replace(trace, values=values)
    return replace(attempt, traces=traces)


def without(attempt, *names):
    return replace(attempt, traces={name: trace for name, trace in attempt.traces.items() if name not in names})


def ended(status, summary="RuntimeError: broke at 0x7f12"):
    return Attempt("", "", 1, status, summary, rank=0)


class Run:
    """Every cell and reference is healthy until `set` says otherwise."""

    def __init__(self, *arguments, stacks=("baseline", "candidate"), gpus=0):
        self.plan = request.read(arguments or ["matrix.grad_accum=4"], gpus=gpus).plan
        self.manifest = Manifest(
            started="",
            sweep=None,
            asked={},
            isolation="fork",
            plan=self.plan,
            stacks=[_stack(name, f"{number}.0") for number, name in enumerate(stacks, start=1)],
        )
        self.attempts = {}
        for cell in self.plan.cells:
            for number, stack in enumerate(stacks):
                self.set(stack, healthy(10 + number), task=cell.id)
                self.set(stack, healthy(), task=ReferenceKey("reference", cell.reference_group).task())
            for repeat in range(1, REPEATS + 1):
                self.set("baseline", healthy(repeat), task=ReferenceKey("reference", cell.reference_group).task(repeat))

    def changing(self, package, before, after, named=True):
        """The stacks differ in this package too."""
        stacks = [
            stack.model_copy(update={"versions": stack.versions | {package: version}})
            for stack, version in zip(self.manifest.stacks, (before, after), strict=True)
        ]
        stacks[1] = stacks[1].model_copy(update={"named": stacks[1].named | ({package: after} if named else {})})
        self.manifest = self.manifest.model_copy(update={"stacks": stacks})
        return self

    def on_both(self, *attempts, task=None):
        return self.set("baseline", *attempts, task=task).set("candidate", *attempts, task=task)

    def reference(self, repeat=0):
        return ReferenceKey("reference", self.plan.cells[0].reference_group).task(repeat)

    def set(self, stack, *attempts, task=None):
        task = task or self.plan.cells[0].id
        self.attempts[stack, task] = [
            replace(attempt, stack=stack, task=task, number=number) for number, attempt in enumerate(attempts, start=1)
        ]
        return self

    @property
    def evidence(self):
        return Evidence(self.attempts)

    def verdict(self, issues=(), **criteria):
        return judge(self.manifest, self.evidence, Criteria(**criteria), issues)

    def cell(self, issues=(), **criteria):
        return self.verdict(issues, **criteria).cells[0]


def _stack(name, version):
    lock = Lock(python="python", python_version="3.11.0", install={"deepspeed": f"=={version}"})
    return Stack(
        name=name, label=name, lock=lock, versions={"deepspeed": version}, pinned=["deepspeed"], env={}, warnings=[]
    )
