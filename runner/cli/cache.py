"""The `cache` verb."""

from __future__ import annotations

import argparse
from collections import defaultdict

from rich.table import Table
from rich.text import Text

from runner.cli.console import show
from runner.errors import UsageError
from runner.formatting import count, size
from runner.stacks import cache, cache_entries
from runner.stacks.cache_entries import CacheEntry


def main(options: argparse.Namespace) -> int:
    if options.action == "prune":
        _prune(30 if options.older_than is None else options.older_than, options.dry_run)
    elif options.older_than is not None or options.dry_run:
        raise UsageError("--older-than and --dry-run are for pruning. Write `cache prune`.")
    elif entries := cache_entries.entries():
        show(_table(entries))
        show(f"\nIn {cache.root()}. A file that several entries share counts for the first.")
    else:
        show(f"The cache in {cache.root()} is empty.")
    return 0


def _table(entries: list[CacheEntry]) -> Table:
    """Those of a kind that have nothing to tell them apart share a row."""
    rows: dict[tuple[str, str], list[CacheEntry]] = defaultdict(list)
    for entry in entries:
        rows[entry.kind, entry.holds].append(entry)
    table, counted = Table("kind", "holds", box=None, pad_edge=False, header_style="dim"), set[int]()
    for title in ("entries", "size", "days unused"):
        table.add_column(title, justify="right")
    for (kind, holds), own in rows.items():
        idle = dict.fromkeys(str(int(entry.idle_days)) for entry in (own[0], own[-1]))
        table.add_row(kind, Text(holds), str(len(own)), size(sum(one.size(counted) for one in own)), " to ".join(idle))
    return table


def _prune(days: float, dry_run: bool) -> None:
    entries, removed, busy = cache_entries.entries(), 0, 0
    for entry in (one for one in entries if one.is_due(days)):
        with entry.unused() as free:
            busy += not free
            if free and entry.is_due(days):  # its build may have ended meanwhile
                removed += 1
                if entry.holds:
                    show(f"  {entry.kind}: {entry.holds}")
                if not dry_run:
                    entry.remove()
    said = f"{'Would remove' if dry_run else 'Removed'} {removed} of {count(len(entries), 'item')}"
    show(f"{said}: those unused for {days:g} days, and unfinished builds.{f' Left {busy} in use.' * bool(busy)}")
