"""How often a fault in one module is placed in the right module and phase."""

from __future__ import annotations

import argparse
import random
import sys
import typing
from collections import Counter
from pathlib import Path

from benchmarks.harness import INJECTOR, print_table, run_sweep
from runner.judge.verdict import Location, Phase

_PHASES: tuple[Phase, ...] = typing.get_args(Phase)
_ON_ONE_RANK = ("forward", "backward")
_IN_A_LAYER = (
    *("input_layernorm", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"),
    *("post_attention_layernorm", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
)
_MODULES = (
    *("model.embed_tokens", "model.norm", "lm_head"),
    *(f"model.layers.{layer}.{name}" for layer in (0, 1) for name in _IN_A_LAYER),
)
_FACTORS = {"fp32": (0.9, 0.99, 1.01, 1.1, 2), "bf16": (0.25, 0.5, 2, 3)}  # a smaller fault in bf16 is no finding
_MUST_PLACE = 0.9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/benchmark-locating"))
    parser.add_argument("--trials", type=int, default=20, help="in each phase")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    totals: Counter[tuple[Phase, str]] = Counter()
    for seed in range(options.seed, options.seed + options.trials):
        totals.update(_one_trial_of_each_phase(options.out / str(seed), seed))
    rows = []
    for phase in _PHASES:
        right_rank = totals[phase, "right rank"] if phase in _ON_ONE_RANK else "-"
        rows.append([phase, options.trials, totals[phase, "found"], totals[phase, "placed"], right_rank])
    print_table(["Phase", "Trials", "The cell fails", "Right module and phase", "Right rank too"], rows)
    return int(any(totals[phase, "placed"] < _MUST_PLACE * options.trials for phase in _PHASES))


def _one_trial_of_each_phase(out: Path, seed: int) -> list[tuple[Phase, str]]:
    """Draws a cell, and for each phase a module, a size and a rank. Returns what went right, by phase."""
    draw = random.Random(seed)
    precision = draw.choice(list(_FACTORS))
    cell = {
        "zero_stage": draw.choice((1, 2, 3)),
        "precision": precision,
        "driver": draw.choice(("engine", "trainer")),
        "grad_accum": draw.choice((1, 4)),
        "scenario": "export",
    }
    modules = {phase: draw.choice(_MODULES) for phase in _PHASES}
    rank = draw.choice((0, 1))
    faults = []
    for phase, module in modules.items():
        fault = f"wrong_{phase}@{module}@{draw.choice(_FACTORS[precision])}"
        faults.append(f"{fault}@{rank}" if phase in _ON_ONE_RANK else fault)
    sweep = {"only": [cell], "candidate": {"injected-faults": str(INJECTOR), "env": {"INJECTED_FAULT": faults}}}
    verdict = run_sweep(out, sweep, f"seed={seed}", "confirm=false")

    results: list[tuple[Phase, str]] = []
    for phase, fault, judged in zip(_PHASES, faults, verdict.cells, strict=True):
        location: Location | None = judged.lead.location if judged.lead else None
        if judged.outcome == "regression":
            results.append((phase, "found"))
        if location and (location.phase, location.module) == (phase, modules[phase]):
            results.append((phase, "placed"))
            if phase in _ON_ONE_RANK and location.ranks == [rank]:
                results.append((phase, "right rank"))
        else:
            print(f"Missed {fault} in {judged.id}: {location.summary if location else judged.outcome}", flush=True)
    return results


if __name__ == "__main__":
    sys.exit(main())
