"""What the cells cost, as tables that every form of the report shows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from runner.formatting import duration, listing, size
from runner.judge.verdict import CellVerdict, Costs, Ratio
from runner.plan import axes
from runner.store.manifest import Manifest

GROWTH = "What got slower"
TIMED_RUNS = "Timed runs"
_UNTIMED = "Times and peaks are from the run with probes, and are not judged."
_UNTIMED_COMMAND = "Times and peaks are from the run with probes. Only a gross change of them blocks."


@dataclass(frozen=True)
class Table:
    """A table of text, which each form of the report draws in its own way."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


@dataclass(frozen=True)
class ScalingPoint:
    """One point of a scaling curve."""

    series: str
    nodes: int
    speeds: dict[str, float]  # by side, in tokens a second
    efficiencies: dict[str, float]  # by side, where 1 is linear scaling
    mixed_hardware: bool  # the points of its series ran on different hardware


_FORMATTERS: dict[str, Callable[[Costs], str | None]] = {
    "Tokens/s": lambda costs: _format(costs.tokens_per_second, "{:,.0f}".format),
    "Tokens/s a device": lambda costs: _format(costs.tokens_per_second_per_device, "{:,.0f}".format),
    "Step, median": lambda costs: _format(costs.step_time.get("median"), duration),
    "Step, p10": lambda costs: _format(costs.step_time.get("p10"), duration),
    "Step, p90": lambda costs: _format(costs.step_time.get("p90"), duration),
    "Forward": lambda costs: _format(costs.forward_time, duration),
    "Backward": lambda costs: _format(costs.backward_time, duration),
    "Optimizer": lambda costs: _format(costs.optimizer_time, duration),
    "Start-up": lambda costs: _format(costs.start_time, duration),
    "Load": lambda costs: _format(costs.load_time, duration),
    "FLOP utilisation": lambda costs: _format(costs.flop_utilisation, "{:.1%}".format),
    "Slowest rank": lambda costs: _format(costs.slowest_rank, str),
    "Peak device memory": lambda costs: _format(costs.peak_device_bytes, size),
    "Peak host memory": lambda costs: _format(costs.peak_host_bytes, size),
    "Device growth a step": lambda costs: _format(costs.device_growth, size),
    "Host growth a step": lambda costs: _format(costs.host_growth, size),
    "Collectives a step": lambda costs: _format(costs.collectives, "{:,.0f}".format),
    "Their bytes": lambda costs: _format(costs.collective_bytes, size),
    "Python calls a step": lambda costs: _format(costs.python_calls, "{:,.0f}".format),
    "Operator calls a step": lambda costs: _format(costs.operator_calls, "{:,.0f}".format),
    "Transport": lambda costs: listing(costs.transports),
}
_TIMED_RUN_COLUMNS = (
    "Tokens/s",
    "Step, median",
    "FLOP utilisation",
    "Peak device memory",
    "Peak host memory",
    "Collectives a step",
    "Python calls a step",
    "Operator calls a step",
)


def tables(manifest: Manifest, cells: list[CellVerdict]) -> list[Table]:
    """Builds the cost tables for one candidate's cells. There are none unless timing was asked for."""
    timed = [cell for cell in cells if cell.was_timed]
    all_tables = (
        ratio_table(timed),
        growth_table(timed),
        _timed_runs_table(timed),
        _scaling_table(manifest, timed),
        _bandwidth_table(timed),
    )
    return [table for table in all_tables if table.rows]


def ratio_table(cells: list[CellVerdict]) -> Table:
    """Lists each cost of the candidate over the baseline's. Bandwidth has a table of its own."""
    rows = []
    for cell in cells:
        for ratio in cell.ratios:
            if ratio.signal != "bandwidth":
                rows.append([cell.id, ratio.title, str(ratio), str(ratio.pairs), _answer(ratio)])
    header = ["Cell", "Cost", "Candidate / baseline", "Pairs", "Answer"]
    note = "Above 1 is slower, or uses more memory or communication. Each interval allows for the number of cells."
    return Table("Ratios", header, rows, note)


def growth_table(cells: list[CellVerdict]) -> Table:
    """Lists what grew most in each cell whose steps are slower, from the slowest cell on."""
    rows = []
    for cell in sorted((cell for cell in cells if cell.growth), key=lambda cell: -cell.ratios[0].ratio):
        for grown in cell.growth:
            times = _join_sides(map(duration, (grown.seconds_before, grown.seconds_after)))
            calls = _join_sides(f"{calls:,.0f}" for calls in (grown.calls_before, grown.calls_after))
            rows.append([cell.id, grown.kind, grown.name, times, calls, grown.caller or "-"])
    note = "For one step under a profiler, which slows Python down. Each time leaves out the callees of the same kind."
    return Table(GROWTH, ["Cell", "Kind", "Name", "Time", "Calls", "Called by"], rows, note)


def cell_table(cell: CellVerdict) -> Table:
    """Lists every cost that was measured in one cell, with a column for each stack."""
    rows = []
    for title in _FORMATTERS:
        values = _formatted_costs(cell, title)
        if set(values) != {"-"}:
            rows.append([title, *values])
    header = ["", *(side.capitalize() for side in cell.stacks)]
    note = "" if cell.was_timed else _UNTIMED_COMMAND if cell.ran else _UNTIMED
    return Table("Costs", header, rows, note)


def scaling_points(cells: list[CellVerdict]) -> list[ScalingPoint]:
    """Finds the scaling curves: series of timed cells that differ only in their number of nodes.

    Efficiency is the speed for each node, over that of the cell with the fewest nodes.
    """
    series: dict[str, list[CellVerdict]] = defaultdict(list)
    for cell in sorted(cells, key=lambda cell: int(cell.axes["nodes"])):
        if not all(costs.timed_runs and costs.tokens_per_second for costs in _costs_of(cell)):
            continue
        name = axes.BUILT_IN.label(cell.axes, [axis for axis in cell.axes if axis not in ("nodes", "scaling")])
        # On one node, weak and strong scaling are the same, so that cell starts both curves.
        kinds = ["strong", "weak"] if cell.axes["nodes"] == 1 else [str(cell.axes.get("scaling", "strong"))]
        for kind in kinds:
            series[f"{name}, {kind}"].append(cell)

    points: list[ScalingPoint] = []
    for name, members in series.items():
        if len({cell.axes["nodes"] for cell in members}) > 1:
            points += _scaling_points(name, members)
    return points


def _scaling_points(name: str, cells: list[CellVerdict]) -> Iterator[ScalingPoint]:
    def speed_per_node(cell: CellVerdict, side: str) -> float:
        return (cell.stacks[side].costs.tokens_per_second or 0.0) / int(cell.axes["nodes"])

    hardware: set[str] = set()
    for cell in cells:
        hardware.update(*(costs.hardware for costs in _costs_of(cell)))
    by_nodes = {int(cell.axes["nodes"]): cell for cell in cells}
    for nodes, cell in by_nodes.items():
        speeds = {side: speed_per_node(cell, side) * nodes for side in cell.stacks}
        efficiencies = {side: speed_per_node(cell, side) / speed_per_node(cells[0], side) for side in cell.stacks}
        yield ScalingPoint(name, nodes, speeds, efficiencies, mixed_hardware=len(hardware) > 1)


def _scaling_table(manifest: Manifest, cells: list[CellVerdict]) -> Table:
    points = scaling_points(cells)
    rows = []
    for point in points:
        speeds = _join_sides(f"{speed:,.0f}" for speed in point.speeds.values())
        efficiencies = _join_sides(f"{efficiency:.0%}" for efficiency in point.efficiencies.values())
        rows.append([point.series, str(point.nodes), speeds, efficiencies])
    notes = []
    if any(point.mixed_hardware for point in points):
        notes.append("The node counts ran on different hardware.")
    if manifest.asked.get("launcher") == "local":
        notes.append("The nodes were simulated on one machine.")
    return Table("Scaling", ["Series", "Nodes", "Tokens/s", "Efficiency"], rows, " ".join(notes))


def _timed_runs_table(cells: list[CellVerdict]) -> Table:
    cells = [cell for cell in cells if any(costs.step_time for costs in _costs_of(cell))]
    all_costs = [costs for cell in cells for costs in _costs_of(cell)]
    titles = [title for title in _TIMED_RUN_COLUMNS if any(_FORMATTERS[title](costs) for costs in all_costs)]
    rows = [[cell.id, *(_join_sides(_formatted_costs(cell, title)) for title in titles)] for cell in cells]
    return Table(TIMED_RUNS, ["Cell", *titles], rows)


def _bandwidth_table(cells: list[CellVerdict]) -> Table:
    rows = []
    for cell in cells:
        bandwidths = [costs.bus_bandwidth for costs in _costs_of(cell)]
        ratios = {ratio.measure: ratio for ratio in cell.ratios}
        for collective, by_message_size in bandwidths[0].items():
            for message_size in by_message_size:
                speeds = [bandwidth.get(collective, {}).get(message_size, 0) / 1e9 for bandwidth in bandwidths]
                speed_text = _join_sides(f"{speed:,.2f}" for speed in speeds)
                ratio = ratios.get(f"collective_time.{collective}.{message_size}")
                comparison = [str(ratio), _answer(ratio)] if ratio else ["-", "-"]
                rows.append([cell.id, collective, size(message_size), speed_text, *comparison])
    header = ["Cell", "Collective", "Message", "GB/s", "Time, candidate / baseline", "Answer"]
    return Table("Bus bandwidth", header, rows)


def _costs_of(cell: CellVerdict) -> list[Costs]:
    return [result.costs for result in cell.stacks.values()]


def _formatted_costs(cell: CellVerdict, title: str) -> list[str]:
    return [_FORMATTERS[title](costs) or "-" for costs in _costs_of(cell)]


def _answer(ratio: Ratio) -> str:
    return f"too noisy below {ratio.visible:.0%}" if ratio.answer == "too noisy" else ratio.answer


def _join_sides(values: Iterable[str]) -> str:
    return " -> ".join(values)


def _format(value: float | None, formatter: Callable[[float], str]) -> str | None:
    return None if value is None else formatter(value)
