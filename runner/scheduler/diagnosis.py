"""The further runs that show where a failing cell first goes wrong, and whether a changed setting is the cause."""

from __future__ import annotations

from dataclasses import replace

from runner.judge import diagnosis
from runner.judge.assess import Assessor
from runner.judge.changed_settings import CauseSearch, RunWithOldSettings
from runner.judge.location import traced_runs
from runner.judge.location.traced_runs import TracedRun
from runner.judge.references import References
from runner.judge.verdict import Verdict
from runner.scheduler import workloads
from runner.scheduler.task_requests import TaskRequest
from runner.scheduler.workloads.base import Workload
from runner.store.attempt import Evidence
from runner.store.manifest import Manifest


def pending(manifest: Manifest, evidence: Evidence, verdict: Verdict) -> list[TaskRequest]:
    """Each runs once, however it ends. Candidates share the baseline's."""
    plan = manifest.plan
    workload = workloads.of(plan)
    references = References(evidence, [stack.name for stack in manifest.stacks], plan)
    assessor = Assessor(references, plan.steps, verdict.bands)
    requests = []
    for candidate, judged in diagnosis.cells_to_diagnose(manifest, verdict):
        if traced := traced_runs.of(manifest, evidence, candidate, judged):
            requests += [_traced(workload, run, evidence) for run in (traced.failing, traced.expected, traced.noisy)]
        search = CauseSearch(manifest, evidence, assessor, candidate, judged)
        requests += [_with_old_settings(workload, run, evidence) for run in search.runs()]
    distinct = {(request.stack, request.task): request for request in requests}
    return [request for key, request in distinct.items() if evidence.first_ended(*key) is None]


def _traced(workload: Workload, run: TracedRun, evidence: Evidence) -> TaskRequest:
    if run.reference:
        request = workload.reference(run.stack, run.reference, 0, "")
    else:
        request = workload.cell(run.stack, run.cell, evidence)
    request = replace(request, task=run.task, spec=request.spec | {"traced_steps": run.steps})
    return request if run.resumes else workload.cut_short(request, run.last_step, run.with_noise)


def _with_old_settings(workload: Workload, run: RunWithOldSettings, evidence: Evidence) -> TaskRequest:
    request = workload.cell(run.stack, run.cell, evidence)
    return replace(request, task=run.task, spec=request.spec | {"old_settings": run.values})
