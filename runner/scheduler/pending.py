"""What to run next, as a pure function of what is stored."""

from __future__ import annotations

from dataclasses import replace

from runner.errors import UsageError
from runner.judge import ratios, timed_runs
from runner.judge.references import ReferenceKey, References, skipped_steps
from runner.judge.reruns import ABORT_AT_EXIT
from runner.judge.verdict import BLOCKING, Verdict
from runner.plan.cell_config import builtin
from runner.plan.cells import Cell, Plan
from runner.plan.sizes import GIB
from runner.scheduler import task_requests
from runner.scheduler.task_requests import TaskRequest
from runner.store.attempt import STACK_CHECK, Attempt, Evidence
from runner.store.manifest import Manifest

# The fp64 repeat holds weights, masters, two gradients and two moments, and leaves a fifth for activations.
_REFERENCE_BYTES_A_PARAMETER = 60


def setup_tasks(manifest: Manifest, evidence: Evidence, earlier: Evidence) -> list[TaskRequest]:
    """Surveys, compiled ops and inputs, which all else needs.

    What failed for an `earlier` command is tried again, since the user may have mended the machine meanwhile.
    """
    attempts = {
        key: [one for one in own if one.status == "ok" or one.number > len(earlier.of(*key))]
        for key, own in evidence.attempts.items()
    }
    evidence = replace(evidence, attempts=attempts)
    wanted = []
    for stack in manifest.stacks:
        stack_facts = evidence.settled(stack.name, STACK_CHECK)
        if stack_facts is None:
            wanted.append(task_requests.stack_check(stack.name))
        elif stack_facts.status == "unusable":
            raise UsageError(f"The {stack.name} stack cannot be used: {stack_facts.summary}")
    ops = [
        task_requests.op(stack.name, builder) for stack in manifest.stacks for builder in compiled_ops(manifest.plan)
    ]
    for order in ops:
        build = evidence.settled(order.stack, order.task)
        if not build or (build.status == "ok" and order.spec["folder"] not in evidence.inputs):
            wanted.append(order)
    for model in dict.fromkeys(cell.model for cell in manifest.plan.runnable()):
        wanted += _inputs(manifest, evidence, model)
    return wanted


def compiled_ops(plan: Plan) -> list[str]:
    return sorted(
        {builder for cell in plan.every_cell() for builder in builtin.compiled_ops(cell.axes, cell.ds_config)}
    )


def measurements(manifest: Manifest, evidence: Evidence) -> list[TaskRequest]:
    plan, stacks = manifest.plan, [stack.name for stack in manifest.stacks]
    references = References(evidence, stacks, plan)
    targets: dict[ReferenceKey, str] = {}
    for cell in plan.runnable():
        targets |= _targets(manifest, evidence, cell)
    wanted = []
    for target, note in targets.items():
        wanted += [task_requests.reference(stack, plan, target, 0, note) for stack in stacks]
        if stack := references.repeats_on(target):
            wanted += [
                task_requests.reference(stack, plan, target, repeat, note)
                for repeat in range(1, references.repeats + 1)
            ]
    wanted += [task_requests.cell(stack, plan, cell, evidence) for cell in plan.runnable() for stack in stacks]
    distinct = {(order.stack, order.task): order for order in wanted}.values()  # a command's control is a cell too
    return [order for order in distinct if not any(_stands(one, order) for one in evidence.of(order.stack, order.task))]


def timings(manifest: Manifest, evidence: Evidence, verdict: Verdict) -> list[TaskRequest]:
    """The next look's pairs, for each cell whose timing is still open. Half of a pair is run again whole."""
    cells, stacks = (
        {cell.id: cell for cell in manifest.plan.cells},
        {one.label: one.name for one in manifest.candidates},
    )
    wanted = {}
    for judged in (cell for cell in verdict.cells if cell.pairs_wanted):
        stack = stacks[judged.candidate]
        paired = timed_runs.pairs(evidence, stack, judged.id)
        for number in (number for number in range(1, judged.pairs_wanted + 1) if number not in paired):
            for side in (manifest.baseline.name, stack):
                wanted[side, judged.id, number] = task_requests.timed(side, manifest.plan, cells[judged.id], number)
    return list(wanted.values())


def first_timings(manifest: Manifest, evidence: Evidence, budget: int | None) -> list[TaskRequest]:
    """Before anything is judged, as for `plan` and `--detach`."""
    count = ratios.next_look(0, budget) if len(manifest.stacks) > 1 else timed_runs.ALONE
    return [
        task_requests.timed(stack.name, manifest.plan, cell, number)
        for cell in manifest.plan.runnable()
        if manifest.plan.timed and cell.scenario.trains
        for number in range(1, count + 1)
        if not evidence.settled(manifest.baseline.name, timed_runs.task(cell.id, number))
        for stack in manifest.stacks
    ]


def confirmations(manifest: Manifest, evidence: Evidence, verdict: Verdict) -> list[TaskRequest]:
    """The cheapest cell of each group that blocks, once more and cold: is it flaky, or was it the fork?"""
    cells = {cell.id: cell for cell in manifest.plan.cells}
    stacks = {stack.label: stack.name for stack in manifest.candidates}
    wanted = []
    for group in verdict.groups:
        if group.outcome not in BLOCKING or group.outcome == "flaky":
            continue
        stack, lead = stacks[group.candidate], verdict.cell(group.candidate, group.cells[0]).lead
        if lead and (timed_runs.is_one(lead.attempt) or lead.signature == ABORT_AT_EXIT):  # repeated already
            continue
        reruns = [[one for one in evidence.of(stack, name) if one.status != "lost"][1:] for name in group.cells]
        if not any(attempt.cold for attempts in reruns for attempt in attempts):
            order = task_requests.cell(stack, manifest.plan, cells[group.cells[0]], evidence)
            wanted.append(replace(order, cold=True, confirms=bool(lead and not lead.relative)))
    return wanted


def reruns(manifest: Manifest, evidence: Evidence, verdict: Verdict) -> list[TaskRequest]:
    """The cells whose outcome depends on whether they end in the same way again."""
    cells = {cell.id: cell for cell in manifest.plan.cells}
    candidates = {stack.label: stack.name for stack in manifest.candidates}
    wanted = {}
    for judged in verdict.cells:
        for side in judged.reruns_wanted:
            stack = candidates[judged.candidate] if side == "candidate" else manifest.baseline.name
            wanted[stack, judged.id] = task_requests.cell(stack, manifest.plan, cells[judged.id], evidence)
    return list(wanted.values())


def remaining(manifest: Manifest, evidence: Evidence, verdict: Verdict) -> str | None:
    """What carrying the run on would do, as the end of a sentence."""
    if manifest.compared:
        return None
    try:
        lacking = {order.kind for order in setup_tasks(manifest, evidence, Evidence({}))}
    except UsageError as error:
        return f"the run cannot go on as it is. {error}"
    tasks = measurements(manifest, evidence)
    if "survey" in lacking or (lacking and tasks):  # inputs that were deleted to save room leave a finished run so
        return "the stacks' checks or the inputs are not done."
    if tasks:
        return f"{len(tasks)} of the run's tasks {'is' if len(tasks) == 1 else 'are'} not done."
    if reruns(manifest, evidence, verdict):
        return "some cells must be run again, to see if they end in the same way."
    if timings(manifest, evidence, verdict):
        return "more timed runs are needed."
    unconfirmed = manifest.asked.get("confirm", True) and confirmations(manifest, evidence, verdict)
    return "what blocks is not confirmed from a cold start." if unconfirmed else None


def _stands(attempt: Attempt, order: TaskRequest) -> bool:
    """The stack has passed its survey, so an attempt that found it unusable speaks of one node."""
    built_since = attempt.summary.startswith(task_requests.UNBUILT) and not order.spec["unbuilt_op"]
    return attempt.status not in ("lost", "unusable") and not built_since


def _inputs(manifest: Manifest, evidence: Evidence, model: str) -> list[TaskRequest]:
    """Made on the baseline, or on the first candidate that can where the baseline cannot."""
    failures = []
    for stack in manifest.stacks:
        needed = task_requests.inputs(stack.name, manifest, model)
        whole = evidence.inputs.keys() - evidence.damaged_inputs
        lacking = [order for order in needed if order.spec["folder"] not in whole]
        failed = evidence.settled(stack.name, lacking[0].task) if lacking else None
        if failed is None or failed.status == "ok":
            return lacking
        failures.append(failed)
    raise UsageError(f"The model {model} cannot be prepared: {failures[0].summary} Its log is in {failures[0].folder}.")


def _targets(manifest: Manifest, evidence: Evidence, cell: Cell) -> dict[ReferenceKey, str]:
    """With the note that the report shows for each."""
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
    attempts = [one for stack in manifest.stacks for one in evidence.of(stack.name, cell.id) if one.status == "ok"]
    return {ReferenceKey("reference", cell.reference_group, skipped_steps(cell, attempt)): "" for attempt in attempts}


def _why_a_control(manifest: Manifest, evidence: Evidence, cell: Cell) -> str | None:
    if manifest.plan.command or cell.unfollowed:
        return f"since plain PyTorch cannot follow {cell.unfollowed or 'the command'}"
    if manifest.plan.reference != "auto":
        return "as asked" if manifest.plan.reference == "control" else None
    if evidence.of(manifest.baseline.name, ReferenceKey("control", cell.reference_group).task()):
        return "as chosen when the run began"
    stack_facts_of_all = [evidence.stack_facts(stack.name) for stack in manifest.stacks]
    memory = min((stack_facts["memory_bytes"] for stack_facts in stack_facts_of_all if stack_facts), default=None)
    parameters = evidence.inputs.get(task_requests.weights_folder(cell.model), {}).get("parameters", 0)
    needed = parameters * _REFERENCE_BYTES_A_PARAMETER
    if memory is None or needed <= memory:
        return None
    return f"which would need about {needed / GIB:,.0f} GiB in one process, where there are {memory / GIB:,.0f}"
