"""A scoreboard of real faults, each run from a good release to a bad one and back, on cells of the release sweep.

A fault scores when its own finding blocks on the way there and is gone on the way back, whatever else is wrong.
"""

from __future__ import annotations

import argparse
import itertools
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.harness import INJECTOR, print_table, run
from runner.judge.known_issues import Symptom
from runner.judge.measures import OF_COSTS
from runner.judge.verdict import BLOCKING, CellVerdict, Finding
from runner.plan import conditions, request
from runner.plan.cells import Cell
from runner.plan.timing import changed_axes


@dataclass(frozen=True)
class Fault:
    name: str
    title: str
    package: str
    bad: str
    good: str
    where: dict[str, Any]  # the cells that should show it
    symptom: dict[str, Any]
    beside: dict[str, str] = field(default_factory=dict)  # pins that both sides need

    @property
    def pins(self) -> tuple[str, str, str, tuple[tuple[str, str], ...]]:
        return self.package, self.bad, self.good, tuple(self.beside.items())


def _injected(name: str, title: str, fault: str, where: dict[str, Any], symptom: dict[str, Any]) -> Fault:
    beside = {"injected-faults": str(INJECTOR)}
    return Fault(name, f"{title} (injected)", "env.INJECTED_FAULT", fault, "", where, symptom, beside)


_ZERO = {"parallel": "zero"}
_TRAINS = _ZERO | {"scenario": "train", "driver": ["engine", "engine_manual", "trainer", "accelerate"]}
_ENGINE = _ZERO | {"scenario": "train", "driver": "engine"}
FAULTS = [
    Fault(
        "A", "hpZ's stale shard", "deepspeed", "0.18.2", "0.18.3",
        _TRAINS | {"hpz": 2}, {"signal": "loss", "step": 1},
    ),
    Fault(
        "B", "Empty deque with two ZeRO-3 engines", "transformers", "5.5.3", "5.5.4",
        {"scenario": "two_models", "zero_stage": 3}, {"signal": "crash", "message": "pop from an empty deque"},
        {"deepspeed": "0.18.9", "kernels": "0.12.3"},
    ),
    Fault(
        "C", "KeyError after loss.backward()", "deepspeed", "0.18.2", "0.18.3",
        {"driver": "engine_autograd", "zero_stage": 1, "offload": "none"},
        {"signal": "crash", "message": "KeyError: 0"},
    ),
    _injected(
        "D", "Loading onto the meta device", "checkpoint_loaded_onto_the_meta_device",
        _TRAINS | {"zero_stage": 3}, {"signal": "crash", "message": "Cannot copy out of meta tensor"},
    ),
    _injected(
        "E", "Logits left sharded", "logits_left_sharded_in_generation",
        {"parallel": "tp", "scenario": "generate"}, {"signal": "generate"},
    ),
    Fault(
        "F", "Micro-batch gradients lost", "deepspeed", "0.18.2", "0.17.5",
        _ENGINE | {"zero_stage": 2, "grad_accum": 4, "offload": "none"}, {"signal": "grad_norm", "step": 1},
    ),
    Fault(
        "G", "Gradients divided twice", "deepspeed", "0.18.4", "0.17.5",
        _ENGINE | {"zero_stage": [1, 2], "grad_accum": 4}, {"signal": "grad_norm", "factor": "1/grad_accum"},
    ),
    Fault(
        "H", "Gradients never cleared", "deepspeed", "0.18.4", "0.17.5",
        _TRAINS | {"zero_stage": 0, "precision": "bf16", "grad_accum": 1}, {"signal": "grad_norm", "step": 2},
    ),
    Fault(
        "I", "Resume goes wrong", "deepspeed", "0.18.4", "0.17.5",
        _ZERO | {"zero_stage": 0, "precision": "bf16", "scenario": "resume"}, {"signal": "resume"},
    ),
    Fault(
        "J", "zero_to_fp32 writes garbage", "deepspeed", "0.16.0", "0.16.1",
        _ZERO | {"zero_stage": 2, "scenario": "export"}, {"signal": "export", "message": "zero_to_fp32"},
    ),
    Fault(
        "K", "Many more collectives", "deepspeed", "0.17.2", "0.17.3",
        _TRAINS | {"zero_stage": 3, "model": "tiny-deep"}, {"signal": "collectives"},
    ),
    Fault(
        "L", "One token too many counted", "transformers", "5.9.0", "5.10.1",
        _ZERO | {"driver": "trainer", "scenario": "train", "precision": "fp32", "zero_stage": "<3", "rows": "even"},
        {"signal": "loss", "factor": 31 / 32}, {"accelerate": "1.14.0"},
    ),
    Fault(
        "M", "The initialiser is skipped", "transformers", "5.2.0", "5.3.0",
        {"scenario": "init", "zero_stage": 3}, {"signal": "init"}, {"accelerate": "1.12.0"},
    ),
    Fault(
        "N", "Crash in the all-gather", "deepspeed", "0.18.7", "0.18.6",
        _TRAINS | {"zero_stage": 2, "grad_accum": 1}, {"signal": "crash", "message": "view"},
    ),
    Fault(
        "O", "Crash in the all-gather of fp32 adapters", "deepspeed", "0.19.2", "0.19.3",
        {"defaults": "library", "adapter": "lora", "driver": "engine"}, {"signal": "crash", "message": "type"},
    ),
    Fault(
        "P", "Crash on a tensor larger than the bucket", "deepspeed", "0.18.1", "0.18.2",
        {"zero_stage": 2, "ds.communication_data_type": "fp32"}, {"signal": "crash", "message": "Error"},
    ),
    Fault(
        "Q", "OneCycle ignores its stairs", "deepspeed", "0.19.3", "0.19.4",
        {"ds.scheduler.type": "OneCycle"}, {"signal": "lr"},
    ),
    Fault(
        "R", "A second forward past the engine", "deepspeed", "0.19.5", "0.19.6",
        {"loop": "module_forward", "zero_stage": 3}, {"signal": "grad_norm", "step": 1},
    ),
    Fault(
        "S", "Weights scrambled by offload_states", "deepspeed", "0.16.4", "0.16.5",
        {"loop": "offloaded_states", "zero_stage": 3}, {"signal": "loss"},
    ),
    Fault(
        "T", "A leak for each engine", "deepspeed", "0.14.4", "0.14.5",
        {"loop": "short_lived_engines"}, {"signal": "memory"},
    ),
    Fault(
        "U", "Every epoch has one order", "accelerate", "1.6.0", "1.7.0",
        {"loop": "own_sampler", "driver": "accelerate", "parallel": "ddp"}, {"signal": "loss"},
    ),
    Fault(
        "V", "Softmax taken twice in the router loss", "transformers", "5.5.4", "5.6.0",
        _ENGINE | {"router_loss": "true", "precision": "fp32"}, {"signal": "gradients"},
    ),
]  # fmt: skip


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as A B C; all of them by default")
    parser.add_argument("--out", type=Path, default=Path("results/regressions"))
    options = parser.parse_args()

    release = request.read(["+sweep=release"]).plan.cells
    chosen = sorted((one for one in FAULTS if one.name in options.names or not options.names), key=lambda one: one.pins)
    rows = []
    for _, alike in itertools.groupby(chosen, key=lambda fault: fault.pins):
        cells = [(fault, _plainest(release, fault)) for fault in alike]
        there, back = (_run(options.out, cells, towards_bad) for towards_bad in (True, False))
        rows += [_score(fault, there[cell.id], back[cell.id]) for fault, cell in cells]
    print_table(["Fault", "Bad", "Good", "Cell", "To the bad", "To the good", "Scores"], sorted(rows))
    scored = sum(row[-1] == "yes" for row in rows)
    print(f"\n{scored} passed, {len(rows) - scored} failed")
    return int(scored < len(rows))


def _plainest(cells: list[Cell], fault: Fault) -> Cell:
    condition = conditions.parse(fault.where, fault.name)
    matching = [cell for cell in cells if conditions.holds(condition, cell.axes)]
    return min(matching, key=lambda cell: changed_axes(cell.axes))


def _run(out: Path, cells: list[tuple[Fault, Cell]], towards_bad: bool) -> dict[str, CellVerdict]:
    fault = cells[0][0]
    before, after = (fault.good, fault.bad) if towards_bad else (fault.bad, fault.good)
    verdict = run(
        out / f"{''.join(fault.name for fault, _ in cells)}-to-{'bad' if towards_bad else 'good'}",
        "+sweep=release",
        "timing.enabled=false",  # none of these faults shows in a time
        f"cells={','.join(cell.id for _, cell in cells)}",
        *(f"baseline.{package}={version}" for package, version in fault.beside.items()),
        f"baseline.{fault.package}={before}",
        f"candidate.{fault.package}={after}",
    )
    return {cell.id: cell for cell in verdict.cells}


def _score(fault: Fault, there: CellVerdict, back: CellVerdict) -> list[str]:
    def own(cell: CellVerdict, stack: str) -> list[Finding]:
        return [one for one in cell.findings if one.stack == stack and Symptom(**fault.symptom).shows_in(one)]

    appears = there.outcome in BLOCKING and any(one.blocks for one in own(there, "candidate"))
    was_there = own(back, "baseline") or fault.symptom["signal"] in OF_COSTS  # only a rise in a cost is a finding
    vanishes = back.stacks["candidate"].status == "ok" and was_there and not own(back, "candidate")
    if any(finding.of_reference for finding in own(there, "candidate")):
        # The reference shares the code at fault. It then shows as a difference, in either direction.
        vanishes = all(finding.of_reference for finding in back.findings)
    versions = ["injected", "as released"] if not fault.good else [f"{fault.package} {fault.bad}", fault.good]
    scores = "yes" if appears and vanishes else "**no**"
    return [f"{fault.name}: {fault.title}", *versions, there.id, there.outcome, back.outcome, scores]


if __name__ == "__main__":
    sys.exit(main())
