"""What the cells cost, as tables that every form of the report shows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from runner.formatting import listing, size
from runner.judge.verdict import CellVerdict, Costs, Ratio
from runner.plan import axes
from runner.store.manifest import Manifest


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


@dataclass(frozen=True)
class Scaled:
    """One point of a scaling curve."""

    series: str
    nodes: int
    speeds: dict[str, float]  # by side
    efficiencies: dict[str, float]
    mixed_hardware: bool


_TITLES: dict[str, Callable[[Costs], str | None]] = {
    "Tokens/s": lambda one: _shown(one.tokens_per_second, "{:,.0f}".format),
    "Tokens/s a device": lambda one: _shown(one.tokens_per_second_per_device, "{:,.0f}".format),
    "Step, median": lambda one: _shown(one.step_time.get("median"), _time),
    "Step, p10": lambda one: _shown(one.step_time.get("p10"), _time),
    "Step, p90": lambda one: _shown(one.step_time.get("p90"), _time),
    "Forward": lambda one: _shown(one.forward_time, _time),
    "Backward": lambda one: _shown(one.backward_time, _time),
    "Optimizer": lambda one: _shown(one.optimizer_time, _time),
    "Start-up": lambda one: _shown(one.start_time, _time),
    "Load": lambda one: _shown(one.load_time, _time),
    "FLOP utilisation": lambda one: _shown(one.flop_utilisation, "{:.1%}".format),
    "Slowest rank": lambda one: _shown(one.slowest_rank, str),
    "Peak device memory": lambda one: _shown(one.peak_device_bytes, size),
    "Peak host memory": lambda one: _shown(one.peak_host_bytes, size),
    "Device growth a step": lambda one: _shown(one.device_growth, size),
    "Host growth a step": lambda one: _shown(one.host_growth, size),
    "Collectives a step": lambda one: _shown(one.collectives, "{:,.0f}".format),
    "Their bytes": lambda one: _shown(one.collective_bytes, size),
    "Transport": lambda one: listing(one.transports),
}
_HEADLINE = (
    "Tokens/s",
    "Step, median",
    "FLOP utilisation",
    "Peak device memory",
    "Peak host memory",
    "Collectives a step",
)


def tables(manifest: Manifest, cells: list[CellVerdict]) -> list[Table]:
    """Of one candidate's cells. There are none where timing was not asked for."""
    timed = [cell for cell in cells if any(result.costs.timed_runs for result in cell.stacks.values())]
    found = (ratios(timed), _headline(timed), _scaling(manifest, timed), _bandwidth(timed))
    return [table for table in found if table.rows]


def ratios(cells: list[CellVerdict]) -> Table:
    rows = [
        [cell.id, ratio.title, str(ratio), str(ratio.pairs), _answer(ratio)]
        for cell in cells
        for ratio in cell.ratios
        if ratio.signal != "bandwidth"
    ]
    header = ["Cell", "Cost", "Candidate / baseline", "Pairs", "Answer"]
    return Table("Ratios", header, rows, "Above 1 is dearer. Each interval allows for the number of cells.")


def of_a_cell(cell: CellVerdict) -> Table:
    rows = [[title, *(show(one.costs) or "-" for one in cell.stacks.values())] for title, show in _TITLES.items()]
    timed = any(one.costs.timed_runs for one in cell.stacks.values())
    note = "" if timed else "Times and peaks are from the run with probes, and are not judged."
    return Table("Costs", ["", *map(str.capitalize, cell.stacks)], [row for row in rows if set(row[1:]) != {"-"}], note)


def scaling(cells: list[CellVerdict]) -> list[Scaled]:
    """Efficiency is the speed for each node, over that of the fewest nodes. On one node, weak and strong are one."""
    series: dict[str, list[CellVerdict]] = defaultdict(list)
    for cell in sorted(cells, key=lambda cell: int(cell.axes["nodes"])):
        name = axes.label(cell.axes, [axis for axis in cell.axes if axis not in ("nodes", "scaling")])
        if all(one.costs.timed_runs and one.costs.tokens_per_second for one in cell.stacks.values()):
            for kind in ("strong", "weak") if cell.axes["nodes"] == 1 else (cell.axes.get("scaling", "strong"),):
                series[f"{name}, {kind}"].append(cell)
    return [
        point
        for name, own in series.items()
        if len({one.axes["nodes"] for one in own}) > 1
        for point in _points(name, own)
    ]


def _points(name: str, cells: list[CellVerdict]) -> Iterator[Scaled]:
    def each_node(cell: CellVerdict, side: str) -> float:
        return (cell.stacks[side].costs.tokens_per_second or 0.0) / int(cell.axes["nodes"])

    hardware = {kind for cell in cells for one in cell.stacks.values() for kind in one.costs.hardware}
    for cell in {cell.axes["nodes"]: cell for cell in cells}.values():
        nodes = int(cell.axes["nodes"])
        speeds = {side: each_node(cell, side) * nodes for side in cell.stacks}
        efficiencies = {side: each_node(cell, side) / each_node(cells[0], side) for side in cell.stacks}
        yield Scaled(name, nodes, speeds, efficiencies, len(hardware) > 1)


def _scaling(manifest: Manifest, cells: list[CellVerdict]) -> Table:
    points = scaling(cells)
    rows = [
        [
            one.series,
            str(one.nodes),
            _pair(f"{speed:,.0f}" for speed in one.speeds.values()),
            _pair(f"{share:.0%}" for share in one.efficiencies.values()),
        ]
        for one in points
    ]
    notes = ["The node counts ran on different hardware."] * any(one.mixed_hardware for one in points)
    notes += ["The nodes were simulated on one machine."] * (manifest.asked.get("launcher") == "local")
    return Table("Scaling", ["Series", "Nodes", "Tokens/s", "Efficiency"], rows, " ".join(notes))


def _headline(cells: list[CellVerdict]) -> Table:
    cells = [cell for cell in cells if any(one.costs.step_time for one in cell.stacks.values())]
    titles = [
        title for title in _HEADLINE if any(_TITLES[title](one.costs) for cell in cells for one in cell.stacks.values())
    ]
    rows = [
        [cell.id, *(_pair(_TITLES[title](one.costs) or "-" for one in cell.stacks.values()) for title in titles)]
        for cell in cells
    ]
    return Table("Timed runs", ["Cell", *titles], rows)


def _bandwidth(cells: list[CellVerdict]) -> Table:
    rows = []
    for cell in cells:
        sides, judged = (
            [one.costs.bus_bandwidth for one in cell.stacks.values()],
            {one.measure: one for one in cell.ratios},
        )
        for collective, by_size in sides[0].items():
            for message in by_size:
                speeds = _pair(f"{side.get(collective, {}).get(message, 0) / 1e9:,.2f}" for side in sides)
                ratio = judged.get(f"collective_time.{collective}.{message}")
                told = [str(ratio), _answer(ratio)] if ratio else ["-", "-"]
                rows.append([cell.id, collective, size(message), speeds, *told])
    return Table(
        "Bus bandwidth", ["Cell", "Collective", "Message", "GB/s", "Time, candidate / baseline", "Answer"], rows
    )


def _answer(ratio: Ratio) -> str:
    return f"too noisy below {ratio.visible:.0%}" if ratio.answer == "too noisy" else ratio.answer


def _pair(shown: Iterator[str]) -> str:
    return " -> ".join(shown)


def _shown(value: float | None, form: Callable[[float], str]) -> str | None:
    return None if value is None else form(value)


def _time(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:,.1f} s"
