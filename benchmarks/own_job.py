"""How well the probes judge a user's own script: faults caught, false alarms, and the time that they add."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from pathlib import Path

from benchmarks import faults, recipes
from benchmarks.harness import INJECTOR, print_table, run
from runner.judge.measures import OF_COSTS
from runner.store.collect import Collector
from runner.store.folder import RunFolder

_MUST_CATCH = 30
_MOST_OVERHEAD = 1.25
_ROUNDS = 3
_INJECTED = f"candidate.injected-faults={INJECTOR.absolute()}"
_HARMLESS = ("attention_without_the_fused_kernel", "linear_layers_summed_in_two_halves", "activation_written_out")
# Each candidate has one combination of these. All but the first round differently from the baseline.
_OTHER_KERNELS = {
    "ATEN_CPU_CAPABILITY": ["avx2", "default"],
    "INJECTED_FAULT": ["", *_HARMLESS, "+".join(_HARMLESS[:2]), "+".join(_HARMLESS)],
}


def main() -> int:
    parts = {"faults": _faults, "healthy": _healthy, "overhead": _overhead}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--out", type=Path, default=Path("results/benchmark-own-job"))
    parser.add_argument("--seed", type=int, default=100)
    options = parser.parse_args()
    met = [parts[name](options.out / name, options.seed) for name in options.parts or parts]
    return int(not all(met))


def _faults(out: Path, seed: int) -> bool:
    names = faults.silent_faults()
    settings = (
        "matrix.precision=fp32,bf16",
        _INJECTED,
        _variables({"INJECTED_FAULT": names}),
        "confirm=false",
        "diagnose=false",
    )
    verdict = run(out, *recipes.TRAINER, *settings, f"seed={seed}", cwd=recipes.SCRIPTS)
    rows = []
    caught = {"fp32": 0, "bf16": 0}
    for name in names:
        row = [name.replace("_", " ")]
        for cell in (cell for cell in verdict.cells if f"={name} " in f"{cell.candidate} "):
            is_caught = faults.is_caught(cell) and cell.lead is not None and cell.lead.signal not in OF_COSTS
            caught[str(cell.axes["precision"])] += is_caught
            row.append(faults.lead_signals([cell]) if is_caught else f"**missed** ({cell.outcome})")
        rows.append(row)
    print_table(["Fault", *caught], [*rows, [f"**Caught, of {len(names)}**", *map(str, caught.values())]])
    return caught["fp32"] >= _MUST_CATCH


def _healthy(out: Path, seed: int) -> bool:
    """Each candidate is a real upgrade, on other kernels."""
    llamafactory = recipes.llamafactory(out / "llamafactory-files")
    methods = "matrix.method=sft,dpo,grpo"
    runs = {
        "trl-fp32": (*recipes.TRL, *recipes.TRL_UPGRADE, methods, "matrix.zero_stage=3"),
        "trl-bf16": (*recipes.TRL, *recipes.TRL_UPGRADE, methods, "matrix.precision=bf16"),
        "accelerate-bf16": (
            *recipes.ACCELERATE,
            *recipes.TRL_UPGRADE,
            "matrix.zero_stage=2,3",
            "matrix.precision=bf16",
        ),
        "llamafactory-fp32": (*llamafactory, "baseline.deepspeed=0.20.2", "candidate.deepspeed=0.20.3"),
    }
    settings = ("steps=12", f"seed={seed}", "confirm=false", "diagnose=false", _INJECTED, _variables(_OTHER_KERNELS))
    rows = []
    alarms = []
    for name, arguments in runs.items():
        folder = out / "llamafactory-files" if name.startswith("llamafactory") else recipes.SCRIPTS
        cells = run(out / name, *arguments, *settings, cwd=folder).cells
        others = [cell for cell in cells if cell.outcome != "pass"]
        alarms += others
        rows.append([name, len(cells), sum(not cell.bitwise_equal for cell in cells), len(others)])
    print_table(["Recipe", "Comparisons", "Not bitwise equal", "Not passed"], rows)
    for cell in alarms:
        print(f"{cell.id}, {cell.candidate}: {cell.outcome}. {cell.lead.summary if cell.lead else cell.reason}")
    return not alarms


def _overhead(out: Path, seed: int) -> bool:
    """The whole of a cell's run, so that reading the saved files counts too."""
    sft = (f"{recipes.TRL[0]} --max_steps {{{{steps}}}}", *recipes.TRL[1:], *recipes.TRL_PINS, "matrix.method=sft")
    jobs = {"Trainer, stage 2": recipes.TRAINER, "TRL SFT, stage 3": (*sft, "matrix.zero_stage=3")}
    rows = []
    ratios = []
    for number, (title, arguments) in enumerate(jobs.items()):
        seconds: dict[str, list[float]] = {"true": [], "false": []}
        for round_number in range(_ROUNDS):
            for probes in sorted(seconds, reverse=round_number % 2 == 1):
                folder = out / f"{number}-{round_number}-{probes}"
                settings = ("steps=12", f"seed={seed}", "command.repeats=0", f"command.probes={probes}")
                cell = run(folder, *arguments, *settings, cwd=recipes.SCRIPTS).cells[0]
                (attempt,) = Collector(RunFolder(folder)).evidence().of("baseline", cell.id)
                assert attempt.status == "ok", attempt.summary
                assert (attempt.probed is not None) == (probes == "true")
                seconds[probes].append(attempt.seconds)
        without, with_probes = (statistics.median(seconds[probes]) for probes in ("false", "true"))
        ratios.append(with_probes / without)
        rows.append([title, f"{without:.1f} s", f"{with_probes:.1f} s", f"{ratios[-1]:.2f}"])
    print_table(["Job", "Without probes", "With", "Ratio"], rows)
    return max(ratios) <= _MOST_OVERHEAD


def _variables(values: dict[str, list[str]]) -> str:
    """One candidate for each combination."""
    listed = ",".join(f"{name}:{json.dumps(choices)}" for name, choices in values.items())
    return "candidate={env:{" + listed + "}}"


if __name__ == "__main__":
    sys.exit(main())
