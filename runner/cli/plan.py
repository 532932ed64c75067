"""The `plan` verb."""

from __future__ import annotations

import argparse

from rich.table import Table
from rich.text import Text

from runner.cli.console import show
from runner.launch import gpus
from runner.plan import request as requests
from runner.plan.request import Request
from runner.prose import count


def main(options: argparse.Namespace) -> int:
    request = read_request(options)
    plan = request.plan
    if options.json:
        print(plan.model_dump_json(include={"cells", "skipped", "coverage"}, indent=1))
        return 0
    show(summary(request))
    table = Table("cell", "nodes", "ranks", "global batch", "micro-batch", box=None, pad_edge=False)
    for cell in plan.runnable():
        table.add_row(Text(cell.id), *map(str, (cell.nodes, cell.ranks, cell.global_batch, cell.micro_batch)))
    if plan.runnable():
        show("")
        show(table)
    left_out = {skip.id: skip.reason for skip in plan.skipped}
    left_out |= {cell.id: cell.cannot_run for cell in plan.cells if cell.cannot_run}
    if left_out:
        show("\nSkipped:\n" + "\n".join(f"  {name}: {reason}" for name, reason in left_out.items()))
    if shapes := sorted({cell.nodes for cell in plan.runnable()}):
        show(f"\nJobs, each with a turn for {', '.join(side.label for side in request.sides)}:")
    for nodes in shapes:
        cells = sum(cell.nodes == nodes for cell in plan.runnable())
        show(f"  {nodes} x {plan.procs_per_node} ranks: {count(cells, 'cell')}")
    return 0


def read_request(options: argparse.Namespace, needs_cells: bool = True) -> Request:
    folders = [folder.expanduser() for folder in options.config_dir]
    return requests.read(options.overrides, folders, len(gpus.visible()), needs_cells)


def summary(request: Request) -> str:
    plan = request.plan
    said = f"{count(len(plan.cells), 'cell')} on {count(len(request.sides), 'stack')}, on {plan.device}"
    said += f" ({len(plan.skipped)} skipped)" if plan.skipped else ""
    said += f"\n{plan.coverage}" if plan.coverage else ""
    if len({cell.global_batch for cell in plan.cells}) > 1:
        said += "\nWith micro_batch set, the global batch grows with a cell's ranks and accumulation."
    return said
