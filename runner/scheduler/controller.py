"""Runs a run whose lock this process holds, and decides what becomes of its jobs if that is cut short."""

from __future__ import annotations

from runner.errors import UsageError
from runner.judge import known_issues
from runner.judge.judge import Criteria, judge
from runner.scheduler import job_cleanup, run_verdict
from runner.scheduler.dispatch import Dispatcher
from runner.scheduler.job_monitor import JobMonitor, StoppedError
from runner.scheduler.loop import Scheduler


def run(dispatcher: Dispatcher, monitor: JobMonitor, criteria: Criteria, detach: bool) -> bool:
    """Runs to the end, or with `detach` only submits. Returns whether jobs are left running.

    Every error is passed on. The jobs are cancelled first if the run cannot go on (`UsageError`), if it was cancelled
    (`StoppedError`), or if they need this process. A place in a queue is kept, whatever else has happened.
    """
    issues = known_issues.shipped()
    try:
        scheduler = Scheduler(
            dispatcher, monitor, lambda evidence: judge(dispatcher.manifest, evidence, criteria, issues)
        )
        if detach:
            return bool(scheduler.submit_ahead())
        scheduler.run()
        return False
    except BaseException as error:
        if isinstance(error, (UsageError, StoppedError)) or not monitor.launcher.queues:
            job_cleanup.cancel(dispatcher.run, monitor.launcher)
        if isinstance(error, (UsageError, StoppedError, KeyboardInterrupt)):
            run_verdict.write_reports(dispatcher.run, dispatcher.manifest, criteria, monitor.collector)
        raise
