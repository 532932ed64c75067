"""What `upgrade` prints, and its report.html."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from runner.formatting import count, listing
from runner.report.html import page
from runner.store.upgrade import HeldBack, TriedSet, Upgrade

_MOST_CELLS_DRAWN = 12
_MOST_VERSIONS_NAMED = 3
_TILES = {  # the outcome of a cell whose colour and mark each is drawn with
    "qualified": "pass",
    "not qualified": "regression",
    "undecided": "incomplete",
    "does not install": "fail",
    "untested": "skipped",
}


@dataclass(frozen=True)
class Column:
    """One release in a package's chart, or several that were not run."""

    title: str
    remark: str = ""
    tried: TriedSet | None = None
    is_chosen: bool = False


@dataclass(frozen=True)
class ReleaseChart:
    """One package's releases, the oldest first, against the outcome of the whole run and of each cell that varies."""

    package: str
    columns: list[Column]
    cells: list[str] = field(default_factory=list)


def headline(upgrade: Upgrade) -> tuple[str, str]:
    """The answer in two or three words, and then the versions, or why there is none."""
    if upgrade.recommended is None:
        return "No answer", upgrade.no_answer
    parts = []
    for package, version in upgrade.pins.items():
        before = upgrade.baseline.get(package, "absent")
        if version != before:
            parts.append(f"{package} {before} -> {version}")
        elif upgrade.recommended.moves or upgrade.fixed:
            parts.append(f"{package} stays at {version}")
        else:
            parts.append(f"{package} {version}")
    parts += [f"{key}={value}" for key, value in upgrade.fixed.items()]
    return "Upgrade" if upgrade.recommended.moves or upgrade.fixed else "Stay put", ", ".join(parts)


def held_back(upgrade: Upgrade) -> list[tuple[str, HeldBack]]:
    """Neighbouring releases that share a reason, by name, with the newest of them."""
    groups = []
    for (package, *_), alike in itertools.groupby(upgrade.held_back, lambda held: (held.package, held.reason)):
        releases = list(alike)
        groups.append((f"{package} {_span([release.version for release in releases])}", releases[0]))
    return groups


def render_text(upgrade: Upgrade) -> str:
    """For the terminal."""
    answer, subject = headline(upgrade)
    lines = ["", f"{answer.upper()}: {subject}"]
    if upgrade.recommended is None:
        return "\n".join(lines)
    cells = count(len(upgrade.recommended.cells), "cell")
    lines.append(f"This set was run as a whole, in {cells}. {upgrade.recommended.reason}".rstrip())
    if upgrade.install:
        lines += ["", f"    {upgrade.install}"]
    if upgrade.held_back:
        lines += ["", "Held back:"]
        lines += [f"  {name}: {release.outcome}. {release.reason}" for name, release in held_back(upgrade)]
    if upgrade.out_of_range:
        outside = [f"{package} {_span(versions)}" for package, versions in upgrade.out_of_range.items()]
        lines += ["", f"Outside your ranges, and not tried: {'; '.join(outside)}."]
    lines += ["", "Not covered:", *(f"  {sentence}" for sentence in upgrade.scope)]
    return "\n".join(lines)


def render_page(upgrade: Upgrade) -> str:
    """The text of report.html. It links to each trial's own."""
    template = page.jinja_environment().get_template("upgrade.html.jinja")
    charts = [_chart(upgrade, package) for package in upgrade.pins]
    return template.render(
        upgrade=upgrade, headline=headline(upgrade), held_back=held_back(upgrade), charts=charts, tiles=_TILES
    )


def _chart(upgrade: Upgrade, package: str) -> ReleaseChart:
    assert upgrade.recommended is not None
    columns = []
    has_moved = package in upgrade.recommended.moves
    if has_moved:
        columns.append(Column(upgrade.baseline.get(package, "absent"), "yours"))
    if passed_over := upgrade.passed_over.get(package):
        columns.append(Column(_span(passed_over), "not tried"))
    remark = "move here" if has_moved else "stay here"
    columns.append(Column(upgrade.pins[package], remark, upgrade.recommended, is_chosen=True))
    newer = [release for release in upgrade.held_back if release.package == package]
    if newer and newer[0].outcome == "untested":
        columns.append(Column(_span([release.version for release in newer]), "untested", newer[0]))
    else:
        columns += [Column(release.version, release.outcome, release) for release in reversed(newer)]
    if outside := upgrade.out_of_range.get(package):
        columns.append(Column(_span(outside), "out of range"))

    runs = [column.tried.cells for column in columns if column.tried]
    cells = dict.fromkeys(cell for outcomes in runs for cell in outcomes)
    failing = [
        cell for cell in cells if any(outcomes.get(cell, "pass") not in ("pass", "skipped") for outcomes in runs)
    ]
    return ReleaseChart(package, columns, list(failing or cells)[:_MOST_CELLS_DRAWN] if newer else [])


def _span(newest_first: list[str]) -> str:
    if newest_first[_MOST_VERSIONS_NAMED:]:
        return f"{newest_first[-1]} to {newest_first[0]} ({len(newest_first)} releases)"
    return listing(reversed(newest_first))
