"""Writes the reproducer, and runs it on both stacks."""

from __future__ import annotations

import json
import logging
import operator
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import yaml

from runner.config.record import digest
from runner.judge import findings
from runner.protocol import auto_sizes, model_loading
from runner.protocol.files import read_tail
from runner.protocol.input_facts import FACTS_FILE, read_facts
from runner.protocol.layout import phase_folder
from runner.protocol.redaction import SECRET_NAME
from runner.report import markdown, wording
from runner.store.attempt import Attempt
from runner.store.collect import Collector
from runner.store.folder import AttemptSpec, RunFolder
from runner.store.manifest import Stack
from runner.triage.reductions import CellSetup
from runner.triage.reproducer import checks, helpers
from runner.triage.shrinking import FailingRun
from runner.triage.target import TargetFinding
from runner.triage.trials import Pins, Trials, path_list

NAME = "reproducer"
_FAILURE_PREFIX = "WRONG: "  # begins the script's last line if a check fails
_CELL_SETTINGS = ("matrix", "only", "ds_config", "micro_batch", "global_batch", "data")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reproducer:
    """The result of running the standalone script."""

    reproduces: bool  # it fails as the cell did on the bad stack, and passes on any good one
    why_not: str = ""
    output: dict[str, str] = field(default_factory=dict)  # by role: "bad" and "good"


def make(
    run: RunFolder, failing_run: FailingRun, setup: CellSetup, trials: Trials, ends: tuple[Pins, Pins]
) -> Reproducer:
    """Writes the `reproducer` folder in `run`, and tries its script on `ends`: the baseline and the candidate."""
    target = failing_run.target
    folder = RunFolder(run.path / NAME)
    stacks = _stacks_by_role(target)
    spec = AttemptSpec.read(failing_run.run.path / "attempts" / stacks["bad"].name / target.cell.id / "1").spec
    for role, stack in stacks.items():
        _write_if_changed(folder, f"requirements-{role}.txt", _requirements(stack))
    if setup.config:
        _write_if_changed(folder, "ds_config.json", json.dumps(setup.config, indent=2) + "\n")
    if target.cell.accelerate_config:
        _write_if_changed(folder, "accelerate.yaml", yaml.safe_dump(target.cell.accelerate_config))
    for filled in (failing_run.run.path / target.finding.attempt).glob("filled.*"):
        _write_if_changed(folder, f"config{filled.suffix}", filled.read_text(encoding="utf-8"))

    why_no_script = checks.why_no_script(target)
    if why_no_script:
        result = Reproducer(False, why_no_script)
    else:
        facts = read_facts(failing_run.run.path / spec["weights"])
        model_source = _copy_inputs(failing_run, spec, facts, folder.path)
        for name, text in helpers.files(spec).items():
            _write_if_changed(folder, name, text)
        _write_if_changed(folder, "train.py", render_script(target, spec, facts, model_source))
        result = _run_script(target, trials, ends, folder.path)
    _write_if_changed(folder, "ISSUE.md", _render_issue(failing_run, setup, result, has_script=not why_no_script))
    return result


def torchrun_command(target: TargetFinding) -> str:
    """Returns the command that starts the script with as many nodes and ranks as the cell."""
    cell = target.cell
    rendezvous = "--standalone"
    if cell.nodes > 1:
        rendezvous = f"--nnodes {cell.nodes} --rdzv-backend c10d --rdzv-endpoint FIRST_NODE"
    return f"torchrun {rendezvous} --nproc-per-node {cell.procs_per_node} train.py"


def _requirements(stack: Stack) -> str:
    pins = {name: f"=={version}" for name, version in stack.lock.inherited.items()} | stack.lock.install
    return "".join(f"{name}{pins[name]}\n" for name in sorted(pins))


def _render_issue(failing_run: FailingRun, setup: CellSetup, result: Reproducer, has_script: bool) -> str:
    target = failing_run.target
    stacks = _stacks_by_role(target)
    template = _jinja_environment(finalize=markdown.escape).get_template("issue.md.jinja")
    return template.render(
        target=target,
        result=result,
        stacks=stacks,
        setup=setup,
        has_script=has_script,
        stack_facts=Collector(failing_run.run).evidence().stack_facts("baseline"),
        wording=wording,
        steps={role: _steps_to_reproduce(target, role, stack) for role, stack in stacks.items()},
    )


def _steps_to_reproduce(target: TargetFinding, role: str, stack: Stack) -> str:
    """Includes the image and the environment variables, since the cause may not be a package."""
    lines = []
    if stack.lock.image:
        lines.append(f"# in the image {stack.lock.image}")
    lines.append(f"pip install -r requirements-{role}.txt  # on Python {stack.lock.python_version}")
    variables = target.manifest.asked.get("site", {}).get("env", {}) | stack.env
    assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items() if not SECRET_NAME.search(name)]
    lines.append(" ".join([*assignments, torchrun_command(target)]))
    return "\n".join(lines)


def _stacks_by_role(target: TargetFinding) -> dict[str, Stack]:
    baseline = target.manifest.baseline
    if target.candidate is baseline:
        return {"bad": baseline}
    if target.fixed:
        return {"bad": baseline, "good": target.candidate}
    return {"bad": target.candidate, "good": baseline}


def _write_if_changed(folder: RunFolder, name: str, text: str) -> None:
    """An unchanged file keeps its modification time, so that a repeated `minimize` reuses its last trial."""
    path = folder.path / name
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        folder.write(name, text)


def _copy_inputs(failing_run: FailingRun, spec: dict[str, Any], facts: dict[str, Any], folder: Path) -> str | None:
    """Copies the batches and a built-in model. A pretrained model is too large, so its name or folder is returned."""
    shutil.copy2(failing_run.run.path / spec["batches"] / "rows.safetensors", folder / "batches.safetensors")
    if facts.get("is_linked"):
        return failing_run.target.manifest.plan.models[failing_run.target.cell.model].source
    shutil.copytree(
        failing_run.run.path / spec["weights"],
        folder / "model",
        ignore=shutil.ignore_patterns(FACTS_FILE),
        dirs_exist_ok=True,
    )
    return None


def render_script(target: TargetFinding, spec: dict[str, Any], facts: dict[str, Any], model_source: str | None) -> str:
    """Returns the text of train.py. `spec` is the cell's training spec, and `facts` are those of its weights."""
    config = target.cell.ds_config or {}
    script_checks = checks.for_target(target)
    update_checks = [check for check in script_checks if check.name.startswith("update of ")]
    template = _jinja_environment().get_template("train.py.jinja")
    return template.render(
        spec=spec,
        cell=target.cell,
        config=config,
        facts=facts,
        source=model_source,
        attention=model_loading.attention(spec["attention"], facts["has_sdpa"]),
        holds_experts=model_loading.HOLDS_EXPERTS.pattern,
        joined=model_loading.JOINED,
        side_by_side=model_loading.SIDE_BY_SIDE,
        dropout_keys=model_loading.DROPOUT_KEYS.pattern,
        dtype_argument_since=model_loading.DTYPE_ARGUMENT_SINCE,
        checks=script_checks,
        **helpers.for_the_template(spec, facts),
        failure_prefix=_FAILURE_PREFIX,
        device=target.manifest.plan.device,
        torchrun=torchrun_command(target),
        shares_a_gpu=target.manifest.plan.ranks_per_gpu > 1,
        checked_tensors=[check.name.removeprefix("update of ") for check in update_checks],
        auto_keys=[key for key in auto_sizes.of(0) if config.get("zero_optimization", {}).get(key) == "auto"],
    )


def _jinja_environment(**options: Any) -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        **options,
    )
    environment.filters |= {
        "fenced": markdown.fenced,
        "merged": operator.or_,
        "py": lambda value: json.dumps(value) if isinstance(value, str) else repr(value),
    }
    return environment


def _run_script(target: TargetFinding, trials: Trials, ends: tuple[Pins, Pins], folder: Path) -> Reproducer:
    """Runs the script as a user's `command=`, so that it uses the same launcher and none of the worker's help."""
    _log.info("Running the reproducer")
    files = [folder / "train.py", *folder.glob("ds_config.json")]
    contents = "".join(file.read_text(encoding="utf-8") for file in files)
    arguments = trials.arguments_for(*ends, *_script_overrides(target, trials, folder), without=_CELL_SETTINGS)
    (trial,) = trials.run([(f"{NAME} {digest(contents)[:4]}", arguments)])
    if trial.verdict is None:
        return Reproducer(False, f"it could not be run. {trial.problem}")

    evidence = Collector(trial.run).evidence()
    cell_id = trial.verdict.cells[0].id
    attempts = {role: evidence.of(stack.name, cell_id)[-1] for role, stack in _stacks_by_role(target).items()}
    output = {role: _script_output(trial.run, attempt) for role, attempt in attempts.items()}
    if not _fails_like_the_cell(target, attempts["bad"]):
        return Reproducer(False, f"on the bad stack it {_describe_result(attempts['bad'])}", output)
    if "good" in attempts and attempts["good"].status != "ok":
        return Reproducer(False, f"on the good stack it {_describe_result(attempts['good'])}", output)
    return Reproducer(True, output=output)


def _script_overrides(target: TargetFinding, trials: Trials, folder: Path) -> list[str]:
    files = [path for path in sorted(folder.iterdir()) if path.suffix not in (".md", ".txt")]
    return [
        f"only=[{{nodes:{target.cell.nodes},procs_per_node:{target.cell.procs_per_node}}}]",
        "ds_config=[]",
        "cells=[]",
        "command=python train.py",
        f"command.files={path_list(files)}",
        "command.repeats=0",
        "command.probes=false",
        "timing.enabled=false",
        f"command.silence={trials.request.settings.timeouts.start}",
    ]


def _fails_like_the_cell(target: TargetFinding, attempt: Attempt) -> bool:
    finding = target.finding
    if finding.signal == "crash":
        return attempt.status == "crash" and (finding.signature or "")[:60] in findings.signature(attempt.traceback)
    if finding.signal == "hang":
        return attempt.status == "hang"
    return attempt.status == "crash" and any(check.failed_in(attempt.traceback) for check in checks.for_target(target))


def _describe_result(attempt: Attempt) -> str:
    return "passes" if attempt.status == "ok" else f"ends as {attempt.status}: {attempt.summary}"


def _script_output(run: RunFolder, attempt: Attempt) -> str:
    log = phase_folder(run.path / attempt.folder, 2) / "rank-0.log"
    lines = read_tail(log, 20_000).splitlines() if log.exists() else []
    return "\n".join(line for line in lines if line.startswith(("step ", _FAILURE_PREFIX, "OK: ")))
