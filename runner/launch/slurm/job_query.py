"""Asks Slurm about all of a run's jobs at once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from runner.launch.slurm import client, states
from runner.launch.slurm.states import Row


def fetch_rows(labels: Iterable[str], known_ids: set[str]) -> list[Row]:
    """List the jobs from squeue, and from sacct those of `known_ids` that squeue has forgotten.

    squeue is asked by job name, since ids are reused, and since a controller can die before it has noted an id.
    Raises SlurmError if squeue fails.
    """
    names = f"--name={','.join(labels)}"
    rows = states.parse_rows(client.run("squeue", "--all", "--noheader", "--states=all", names, states.SQUEUE_FORMAT))
    forgotten_ids = known_ids - {row.id for row in rows}
    if forgotten_ids:
        with contextlib.suppress(client.SlurmError):  # the site may have no accounting
            rows += _final_rows_from_accounting(forgotten_ids)
    return rows


def find_row(rows: list[Row], label: str, slurm_id: str) -> Row | None:
    """Pick a job's row. If its id is not known, only a live job of that name can be ours."""
    for row in rows:
        is_ours = row.id == slurm_id if slurm_id else not row.is_final
        if row.name == label and is_ours:
            return row
    return None


def _final_rows_from_accounting(ids: set[str]) -> list[Row]:
    jobs = f"--jobs={','.join(sorted(ids))}"
    listing = client.run("sacct", "--allocations", "--noheader", "--parsable2", jobs, states.SACCT_FORMAT)
    return [row for row in states.parse_rows(listing) if row.is_final]
