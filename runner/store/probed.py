"""Picks, from what the processes of a user's command recorded, the ranks of the one training that is judged."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from runner.store.merging import Record, Records


@dataclass(frozen=True)
class ProbedTraining:
    """The first training that a command ran."""

    records: Records
    ranks: int
    others: int  # trainings that it ran later, or at the same time
    has_copies: bool  # each of the ranks that were launched trained alone


def first_training(of_processes: list[Record]) -> ProbedTraining:
    """`of_processes` has the `probed` records of a phase, each of which holds all that one process wrote."""
    in_order = sorted(of_processes, key=lambda process: (process["rank"], process["records"][0]["time"]))
    world_size = in_order[0]["records"][0]["world_size"]
    by_rank: dict[int, Record] = {}
    for process in in_order:
        start = process["records"][0]
        if start["world_size"] == world_size:
            by_rank.setdefault(start["rank"], process)
    records: Records = defaultdict(list)
    for rank in sorted(by_rank):
        for record in by_rank[rank]["records"]:
            records[record["kind"]].append(record | {"rank": rank})
    leaders = Counter(process["rank"] for process in in_order if process["records"][0]["rank"] == 0)
    return ProbedTraining(records, world_size, others=max(leaders.values(), default=1) - 1, has_copies=len(leaders) > 1)
