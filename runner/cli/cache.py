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
    """Lists the cache, or prunes it."""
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
    """Entries of one kind that have nothing to tell them apart share a row."""
    rows: dict[tuple[str, str], list[CacheEntry]] = defaultdict(list)
    for entry in entries:
        rows[entry.kind, entry.holds].append(entry)
    table = Table("kind", "holds", box=None, pad_edge=False, header_style="dim")
    for title in ("entries", "size", "days unused"):
        table.add_column(title, justify="right")
    counted_files: set[int] = set()
    for (kind, holds), row in rows.items():
        total = sum(entry.size(counted_files) for entry in row)
        idle_days = dict.fromkeys(str(int(entry.idle_days)) for entry in (row[0], row[-1]))
        table.add_row(kind, Text(holds), str(len(row)), size(total), " to ".join(idle_days))
    return table


def _prune(days: float, dry_run: bool) -> None:
    entries = cache_entries.entries()
    removed = 0
    in_use = 0
    for entry in entries:
        if not entry.is_due(days):
            continue
        with entry.unused() as is_free:
            if not is_free:
                in_use += 1
            elif entry.is_due(days):  # its build may have ended meanwhile
                removed += 1
                if entry.holds:
                    show(f"  {entry.kind}: {entry.holds}")
                if not dry_run:
                    entry.remove()
    verb = "Would remove" if dry_run else "Removed"
    summary = (
        f"{verb} {removed} of {count(len(entries), 'item')}: those unused for {days:g} days, and unfinished builds."
    )
    show(f"{summary} Left {in_use} in use." if in_use else summary)
