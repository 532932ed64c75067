"""The `status` verb, and what is said of jobs that a command leaves behind."""

from __future__ import annotations

import argparse
import os
import shlex

from rich.table import Table
from rich.text import Text

from runner.cli import report
from runner.cli.console import show
from runner.cli.main import UNDECIDED, program
from runner.formatting import count
from runner.launch import jobs as job_files
from runner.launch.interface import JobStatus, Launcher
from runner.report import files, terminal, wording
from runner.scheduler.job_inspector import JobInspector
from runner.scheduler.run_verdict import current_verdict, write_reports
from runner.store.collect import Collector
from runner.store.folder import RunFolder
from runner.store.job_exit import JobExit


def main(options: argparse.Namespace) -> int:
    """Prints the run's jobs and its verdict so far. If nothing is running, it also writes the reports."""
    run = RunFolder(options.folder)
    manifest = run.manifest()
    collector = Collector(run)
    criteria = files.stored_criteria(run)
    with JobInspector(run) as inspector:
        live = inspector.live()
        show(_table(run, inspector.job_statuses, collector))
    if not (live or inspector.watched) and os.access(run.path, os.W_OK):
        verdict = write_reports(run, manifest, criteria, collector)
        report.show_verdict(run, manifest, verdict, collector.evidence())
    else:
        verdict = current_verdict(manifest, collector.evidence(), criteria)
        if live or inspector.watched:
            show(f"\nStill at work. So far, {wording.tally(verdict.cells)}.")
            return verdict.exit_status or UNDECIDED
        show(terminal.render(manifest, verdict, collector.evidence()))
    if left := verdict.unfinished:
        show(f"\nNo job is running, and {left} To carry on, repeat the run's command with out={_quoted(run)}")
    return verdict.exit_status


def left_behind(run: RunFolder, launcher: Launcher) -> str:
    """What a command that ends early leaves running, and how to get back to it."""
    live = {name: status for name, status in launcher.poll().items() if status.state != "ended"}
    submitted = {name: status for name, status in live.items() if status.id}
    held = [status for status in live.values() if not status.id]
    carry_on = f"repeat the command with out={_quoted(run)}"
    if not submitted:
        reasons = [status.detail for status in held if status.detail]
        why = f" No job could be submitted: {reasons[0]}." if reasons else ""
        return f"Nothing is left running.{why} To carry on, {carry_on}"
    lines = [f"The cluster has {count(len(submitted), 'job')} of this run:"]
    lines += [f"  job {name} ({status.id}) {status}" for name, status in submitted.items()]
    if held:
        lines.append(f"{len(held)} more will be submitted when the run is carried on: {held[0].detail}.")
    return "\n".join([*lines, ways_back(run), f"To wait for the verdict, or to redo lost work, {carry_on}"])


def ways_back(run: RunFolder) -> str:
    """The commands that show, follow and cancel a run."""
    verbs = {"status": "To see how it goes", "logs --follow": "To watch it", "cancel": "To stop it"}
    return "\n".join(f"{purpose}: {program()} {verb} {_quoted(run)}" for verb, purpose in verbs.items())


def _quoted(run: RunFolder) -> str:
    return shlex.quote(str(run.path))


def _table(run: RunFolder, seen: dict[str, JobStatus], collector: Collector) -> Table:
    table = Table("job", "id", "nodes x ranks", "tasks done", "state", box=None, pad_edge=False, header_style="dim")
    for job in job_files.read_all(run):
        job_exit = JobExit.read(job.folder) or JobExit(cause="not_submitted")
        job_status = seen.get(job.name) or JobStatus("ended", job_exit.id, job_exit=job_exit)
        attempts = [collector.attempt(folder) for folder in job.attempts()]
        done = f"{sum(attempt.status != 'lost' for attempt in attempts)}/{len(attempts)}"
        state = Text(str(job_status).removeprefix("is "))
        table.add_row(job.name, job_status.id or "-", f"{job.nodes} x {job.procs_per_node}", done, state)
    return table
