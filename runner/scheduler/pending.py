"""Which tasks each stage of a run still needs. Each is a pure function of what is stored."""

from __future__ import annotations

from dataclasses import replace

from packaging.version import Version

from runner.errors import UsageError
from runner.judge import timed_runs, unprepared
from runner.judge.references import ReferenceKey, References, skipped_steps
from runner.judge.reruns import ABORT_AT_EXIT
from runner.judge.verdict import BLOCKING, Verdict
from runner.plan.cell_config import builtin
from runner.plan.cells import Cell, Plan
from runner.plan.sizes import GIB
from runner.scheduler import task_requests, workloads
from runner.scheduler.task_requests import TaskRequest
from runner.scheduler.workloads import built_in
from runner.store.attempt import STACK_CHECK, Attempt, Evidence
from runner.store.manifest import Manifest, Stack

# The fp64 repeat holds weights, masters, two gradients and two moments, and leaves a fifth for activations.
_REFERENCE_BYTES_A_PARAMETER = 60
UNUSABLE = "stack cannot be used"


def setup_tasks(manifest: Manifest, evidence: Evidence, earlier: Evidence) -> list[TaskRequest]:
    """The stack checks, compiled ops and inputs, which all else needs.

    What failed for an `earlier` command is tried again, since the user may have mended the machine meanwhile. Raises
    `UsageError` if a stack is unusable, or if no cell has a model and batches.
    """
    evidence = _without_earlier_failures(evidence, earlier)
    requests = []
    deepspeed_changes = any("deepspeed" in manifest.baseline.differences(stack) for stack in manifest.candidates)
    for stack in manifest.stacks:
        check = evidence.first_ended(stack.name, STACK_CHECK)
        if check is None:
            requests.append(task_requests.stack_check(stack.name, manifest.plan.is_built_in, deepspeed_changes))
        elif check.status == "unusable":
            raise UsageError(f"The {stack.name} {UNUSABLE}: {check.summary}")
    for stack in manifest.stacks:
        for builder in compiled_ops(manifest.plan):
            request = task_requests.op(stack.name, builder)
            build = evidence.first_ended(stack.name, request.task)
            if not build or (build.status == "ok" and request.spec["folder"] not in evidence.inputs):
                requests.append(request)
    for model, task in manifest.plan.models_and_tasks():
        requests += _missing_inputs(manifest, evidence, model, task)
    if manifest.plan.runnable() and not prepared_cells(manifest, evidence):
        raise UsageError(str(unprepared.why(manifest, evidence, manifest.plan.runnable()[0])))
    return requests


def compiled_ops(plan: Plan) -> list[str]:
    """The names of the builders of DeepSpeed's ops that any cell needs."""
    return sorted(
        {builder for cell in plan.all_cell_variants() for builder in builtin.compiled_ops(cell.axes, cell.ds_config)}
    )


def measurements(manifest: Manifest, evidence: Evidence) -> list[TaskRequest]:
    """The references, their repeats, and the cells."""
    plan = manifest.plan
    stacks = [stack.name for stack in manifest.stacks]
    workload = workloads.of(plan)
    references = References(evidence, stacks, plan)
    notes: dict[ReferenceKey, str] = {}
    cells = prepared_cells(manifest, evidence)
    for cell in cells:
        notes |= _references_of(manifest, evidence, cell)

    requests = []
    for key, note in notes.items():
        requests += [workload.reference(stack, key, 0, note) for stack in stacks]
        if stack := references.repeats_on(key):
            repeats = range(1, references.repeats + 1)
            requests += [workload.reference(stack, key, repeat, note) for repeat in repeats]
    requests += [workload.cell(stack, cell, evidence) for cell in cells for stack in stacks]
    distinct = {(request.stack, request.task): request for request in requests}  # a command's control is a cell too
    return [request for request in distinct.values() if not _is_done(request, evidence)]


def reruns(manifest: Manifest, evidence: Evidence, verdict: Verdict) -> list[TaskRequest]:
    """The cells whose outcome depends on whether they end in the same way again."""
    cells = {cell.id: cell for cell in manifest.plan.cells}
    names = names_by_label(manifest)
    requests = {}
    for judged in verdict.cells:
        for side in judged.reruns_wanted:
            stack = names[judged.candidate] if side == "candidate" else manifest.baseline.name
            requests[stack, judged.id] = workloads.of(manifest.plan).cell(stack, cells[judged.id], evidence)
    return list(requests.values())


def confirmations(manifest: Manifest, evidence: Evidence, verdict: Verdict) -> list[TaskRequest]:
    """The cheapest cell of each group that blocks, once more in spawned processes: is it flaky, or was it the fork?"""
    if not manifest.asked.get("confirm", True):
        return []
    cells = {cell.id: cell for cell in manifest.plan.cells}
    names = names_by_label(manifest)
    requests = []
    for group in verdict.groups:
        if group.outcome not in BLOCKING or group.outcome == "flaky":
            continue
        stack = names[group.candidate]
        lead = verdict.cell(group.candidate, group.cells[0]).lead
        if lead and (timed_runs.is_timed_run(lead.attempt) or lead.signature == ABORT_AT_EXIT):  # repeated already
            continue
        if not any(_was_rerun_spawned(evidence.of(stack, cell_id)) for cell_id in group.cells):
            request = workloads.of(manifest.plan).cell(stack, cells[group.cells[0]], evidence)
            requests.append(replace(request, cold=True, confirms=lead is not None and not lead.relative))
    return requests


def names_by_label(manifest: Manifest) -> dict[str, str]:
    """The name of each candidate's stack, by the label that a verdict gives it."""
    return {stack.label: stack.name for stack in manifest.candidates}


def _without_earlier_failures(evidence: Evidence, earlier: Evidence) -> Evidence:
    kept = {}
    for key, attempts in evidence.attempts.items():
        kept[key] = [
            attempt for attempt in attempts if attempt.status == "ok" or attempt.number > len(earlier.of(*key))
        ]
    return replace(evidence, attempts=kept)


def _is_done(request: TaskRequest, evidence: Evidence) -> bool:
    for attempt in evidence.of(request.stack, request.task):
        op_was_built_since = attempt.summary.startswith(built_in.UNBUILT) and not request.spec["unbuilt_op"]
        if attempt.has_ended and not op_was_built_since:
            return True
    return False


def _was_rerun_spawned(attempts: list[Attempt]) -> bool:
    kept = [attempt for attempt in attempts if attempt.status != "lost"]
    return any(attempt.cold for attempt in kept[1:])


def prepared_cells(manifest: Manifest, evidence: Evidence) -> list[Cell]:
    """Those that have their inputs, or may yet get them."""
    return [cell for cell in manifest.plan.runnable() if not unprepared.why(manifest, evidence, cell)]


def _missing_inputs(manifest: Manifest, evidence: Evidence, model: str, task: str) -> list[TaskRequest]:
    """They are made on the first stack that can make them."""
    workload = workloads.of(manifest.plan)
    for stack in _in_order_of_preparing(manifest, model):
        needed = workload.inputs(stack.name, model, task, manifest.sources.get(model))
        missing = [request for request in needed if not _is_whole(request.spec["folder"], evidence)]
        untried = [request for request in missing if not _has_failed(request, evidence)]
        lacks_the_weights = any(request.kind == "weights" and request not in untried for request in missing)
        if not missing or (untried and not lacks_the_weights):
            return untried
    return []


def _in_order_of_preparing(manifest: Manifest, model: str) -> list[Stack]:
    """A shrunk model is saved by transformers, whose earlier releases misread what later ones write."""
    if not manifest.plan.models[model].shrink:
        return manifest.stacks
    return sorted(manifest.stacks, key=lambda stack: Version(stack.versions.get("transformers", "0")))


def _is_whole(folder: str, evidence: Evidence) -> bool:
    return folder in evidence.inputs and folder not in evidence.damaged_inputs


def _has_failed(request: TaskRequest, evidence: Evidence) -> bool:
    attempt = evidence.first_ended(request.stack, request.task)
    return attempt is not None and attempt.status != "ok"


def _references_of(manifest: Manifest, evidence: Evidence, cell: Cell) -> dict[ReferenceKey, str]:
    """The references that a cell needs, each with the note that the report shows for it."""
    if why := _why_a_control(manifest, evidence, cell):
        control = manifest.plan.controls[cell.reference_group].id
        note = (
            f"The control cell {control} and its reordered repeats stand in for the reference, {why}. A fault "
            "that the control shares on every stack cannot be seen."
        )
        return {ReferenceKey("control", cell.reference_group): note}
    if cell.axes["precision"] != "fp16":
        return {ReferenceKey("reference", cell.reference_group): ""}
    # Which steps overflow is known only once the cell has run.
    attempts = [attempt for stack in manifest.stacks for attempt in evidence.of(stack.name, cell.id)]
    finished = [attempt for attempt in attempts if attempt.status == "ok"]
    return {ReferenceKey("reference", cell.reference_group, skipped_steps(cell, attempt)): "" for attempt in finished}


def _why_a_control(manifest: Manifest, evidence: Evidence, cell: Cell) -> str | None:
    """Why a control cell takes the place of the one-process reference, if it does."""
    if unfollowed := workloads.of(manifest.plan).unfollowed(cell):
        return f"since plain PyTorch cannot follow {unfollowed}"
    if manifest.plan.reference != "auto":
        return "as asked" if manifest.plan.reference == "control" else None
    if evidence.of(manifest.baseline.name, ReferenceKey("control", cell.reference_group).task()):
        return "as chosen when the run began"
    of_stacks = [evidence.stack_facts(stack.name) for stack in manifest.stacks]
    memory = min((facts["memory_bytes"] for facts in of_stacks if facts), default=None)
    needed = evidence.model_facts(cell.model, cell.task).get("parameters", 0) * _REFERENCE_BYTES_A_PARAMETER
    if memory is None or needed <= memory:
        return None
    return f"which would need about {needed / GIB:,.0f} GiB in one process, where there are {memory / GIB:,.0f}"
