"""How much of DeepSpeed's engine, ZeRO, precision and checkpoint code the cells of finished runs called.

With two runs, it also lists the cells of the second that would add the most to the first, for their time.
"""

from __future__ import annotations

import argparse
import ast
import re
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.harness import print_table
from runner.judge import reach
from runner.judge.reach import Function
from runner.store.attempt import Attempt, Evidence
from runner.store.collect import Collector
from runner.store.folder import RunFolder

_CORE = re.compile(
    r"deepspeed/(runtime/(engine|base_optimizer|bf16_optimizer|torch_autocast)\.py"
    r"|runtime/(zero|fp16|checkpoint_engine)/|checkpoint/|utils/(zero_to_fp32|tensor_fragment))"
)
# Model-labelled, by file and name: what needs CUDA's streams, graphs or ops, or a package that does.
_NEEDS_A_GPU = re.compile(r"quantiz|deepcompile|compile_backend|auto[st]p_backend|lamb|datastates|_copy_kernel", re.I)
_MOST_SUGGESTED = 15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site_packages", type=Path, help="of the runs' baseline stack, to read its DeepSpeed")
    parser.add_argument("runs", type=Path, nargs="+", help="whose baselines have the same DeepSpeed")
    options = parser.parse_args()

    runs = [Collector(RunFolder(path)).evidence() for path in options.runs]
    core = [function for function in reach.functions_of(runs[0], "baseline") if _CORE.match(function.file)]
    by_run = [{place for attempt in _cells(evidence) for place in attempt.reached} for evidence in runs]
    ever_reached = set[str]().union(*by_run)
    on_a_cpu = [one for one in core if one.place in ever_reached or not _NEEDS_A_GPU.search(f"{one.file} {one.name}")]
    called = _names_in_use(options.site_packages / "deepspeed", {one.name for one in core if one.place in ever_reached})
    with_a_caller = [function for function in on_a_cpu if _has_a_caller(function, called)]

    rows = []
    for number, path in enumerate(options.runs, start=1):
        reached = set[str]().union(*by_run[:number])
        rows.append(
            [
                f"{'and ' if number > 1 else ''}{path.name}",
                *(_share(functions, reached) for functions in (core, on_a_cpu, with_a_caller)),
            ]
        )
    print_table(["Run", "Of all", "Of those that need no GPU", "Of those that DeepSpeed also has a call to"], rows)
    if len(runs) > 1:
        print()
        print_table(["Cell", "Functions that it adds", "Seconds"], _best_additions(by_run[0], _cells(runs[1])))


def _cells(evidence: Evidence) -> list[Attempt]:
    attempts = [
        attempt for (stack, _), of_a_task in evidence.attempts.items() if stack == "baseline" for attempt in of_a_task
    ]
    return [attempt for attempt in attempts if attempt.status == "ok" and attempt.reached]


def _share(functions: list[Function], reached: set[str]) -> str:
    run = sum(function.place in reached for function in functions)
    return f"{run:,} of {len(functions):,} ({run / len(functions):.0%})"


def _names_in_use(package: Path, reached: set[str]) -> set[str]:
    """Those that a module's own code names, or a function that was reached, or a function that any of those names."""
    named_by: dict[str, set[str]] = defaultdict(set)  # by function or class; by "" for the code outside any
    for file in package.rglob("*.py"):
        _collect_names(ast.parse(file.read_bytes()), "", named_by)
    in_use = {"", *(part for name in reached for part in name.split("."))}
    pending = list(in_use)
    while pending:
        new = named_by[pending.pop()] - in_use
        in_use |= new
        pending += new
    return in_use


def _collect_names(node: ast.AST, owner: str, named_by: dict[str, set[str]]) -> None:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Name | ast.Attribute):
            named_by[owner].add(child.id if isinstance(child, ast.Name) else child.attr)
        is_a_definition = isinstance(child, ast.FunctionDef | ast.ClassDef) and not _is_special(child.name)
        _collect_names(child, child.name if is_a_definition else owner, named_by)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _has_a_caller(function: Function, in_use: set[str]) -> bool:
    return all(part in in_use or _is_special(part) for part in function.name.split("."))


def _best_additions(reached: set[str], attempts: list[Attempt]) -> list[list[object]]:
    """In any library. Each is the best of those that are left, once those above it are in."""
    reached = set(reached)
    rows: list[list[object]] = []
    for _ in range(_MOST_SUGGESTED):
        gains = Counter({index: len(set(attempt.reached) - reached) for index, attempt in enumerate(attempts)})
        best = max(gains, key=lambda index: gains[index] / attempts[index].seconds)
        if gains[best]:
            rows.append([attempts[best].task, gains[best], f"{attempts[best].seconds:.1f}"])
            reached.update(attempts[best].reached)
    return rows


if __name__ == "__main__":
    main()
