"""Writes the reproducer, and runs it on both stacks."""

from __future__ import annotations

import json
import logging
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from runner.config.record import digest
from runner.judge import findings
from runner.protocol import auto_sizes
from runner.protocol.files import read_tail
from runner.protocol.input_facts import FACTS_FILE
from runner.protocol.layout import phase_folder
from runner.protocol.redaction import SECRET_NAME
from runner.report import markdown, wording
from runner.store.attempt import Attempt
from runner.store.collect import Collector
from runner.store.folder import AttemptSpec, RunFolder
from runner.store.manifest import Stack
from runner.triage.reductions import Shape
from runner.triage.reproducer import checks
from runner.triage.shrinking import FailingRun
from runner.triage.target import TargetFinding
from runner.triage.trials import Pins, Trials

NAME = "reproducer"
_MARK = "WRONG: "  # begins the script's last words where a check fails
_NOT_FOR_A_COMMAND = ("matrix", "only", "ds_config", "micro_batch", "global_batch", "data")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reproducer:
    reproduces: bool
    why_not: str = ""
    printed: dict[str, str] = field(default_factory=dict)  # by "bad" and "good"


def make(into: RunFolder, seen: FailingRun, trials: Trials, ends: tuple[Pins, Pins]) -> Reproducer:
    target, folder = seen.target, RunFolder(into.path / NAME)
    spec = AttemptSpec.read(seen.run.path / "attempts" / _stacks(target)["bad"].name / target.cell.id / "1").spec
    for role, stack in _stacks(target).items():
        pins = {name: f"=={version}" for name, version in stack.lock.inherited.items()} | stack.lock.install
        _write(folder, f"requirements-{role}.txt", "".join(f"{name}{pins[name]}\n" for name in sorted(pins)))
    if config := Shape.of(target.cell).config:
        _write(folder, "ds_config.json", json.dumps(config, indent=2) + "\n")
    if why := checks.why_no_script(target):
        made = Reproducer(False, why)
    else:
        _write(folder, "train.py", script(target, spec, _copy_inputs(seen, spec, folder.path)))
        made = _try(target, trials, ends, folder.path)
    evidence = Collector(seen.run).evidence()
    given = {
        "target": target,
        "made": made,
        "stacks": _stacks(target),
        "shape": Shape.of(target.cell),
        "scripted": not why,
    }
    given |= {"stack_facts": evidence.stack_facts("baseline"), "wording": wording}
    given |= {"steps": {role: _steps(target, role, stack) for role, stack in _stacks(target).items()}}
    _write(folder, "ISSUE.md", _templates(finalize=markdown.escape).get_template("issue.md.jinja").render(given))
    return made


def torchrun(target: TargetFinding) -> str:
    cell = target.cell
    where = (
        f"--nnodes {cell.nodes} --rdzv-backend c10d --rdzv-endpoint FIRST_NODE" if cell.nodes > 1 else "--standalone"
    )
    return f"torchrun {where} --nproc-per-node {cell.procs_per_node} train.py"


def _steps(target: TargetFinding, role: str, stack: Stack) -> str:
    """All that sets the stack apart, since it may be no package."""
    variables = target.manifest.asked.get("site", {}).get("env", {}) | stack.env
    lines = [f"# in the image {stack.lock.image}"] * bool(stack.lock.image)
    lines += [f"pip install -r requirements-{role}.txt  # on Python {stack.lock.python_version}"]
    setting = "".join(
        f"{name}={shlex.quote(value)} " for name, value in variables.items() if not SECRET_NAME.search(name)
    )
    return "\n".join([*lines, setting + torchrun(target)])


def _stacks(target: TargetFinding) -> dict[str, Stack]:
    baseline, candidate = target.manifest.baseline, target.candidate
    if candidate is baseline:
        return {"bad": baseline}
    return {"bad": baseline, "good": candidate} if target.fixed else {"bad": candidate, "good": baseline}


def _write(folder: RunFolder, name: str, text: str) -> None:
    """What is unchanged keeps its date, so that a hunt that is carried on finds its last trial."""
    path = folder.path / name
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        folder.write(name, text)


def _copy_inputs(seen: FailingRun, spec: dict[str, Any], folder: Path) -> str | None:
    """Returns the model's name or folder, where it is a real one and too large to copy."""
    shutil.copy2(seen.run.path / spec["batches"] / "rows.safetensors", folder / "batches.safetensors")
    if source := seen.target.manifest.plan.models[seen.target.cell.model].source:
        return source
    shutil.copytree(
        seen.run.path / spec["weights"], folder / "model", ignore=shutil.ignore_patterns(FACTS_FILE), dirs_exist_ok=True
    )
    return None


def script(target: TargetFinding, spec: dict[str, Any], source: str | None) -> str:
    config, own = target.cell.ds_config or {}, checks.of(target)
    given = {"spec": spec, "cell": target.cell, "config": config, "source": source, "checks": own, "mark": _MARK}
    given |= {"device": target.manifest.plan.device, "torchrun": torchrun(target)}
    given |= {"shares_a_gpu": target.manifest.plan.ranks_per_gpu > 1}
    given |= {"watched": [one.name.removeprefix("update of ") for one in own if one.name.startswith("update of ")]}
    given |= {"auto": [key for key in auto_sizes.of(0) if config["zero_optimization"].get(key) == "auto"]}
    return _templates().get_template("train.py.jinja").render(given)


def _templates(**options: Any) -> jinja2.Environment:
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
        "py": lambda value: json.dumps(value) if isinstance(value, str) else repr(value),
    }
    return environment


def _try(target: TargetFinding, trials: Trials, ends: tuple[Pins, Pins], folder: Path) -> Reproducer:
    """As a command of the user's, so that it runs on the same launcher with none of the worker's help."""
    _log.info("Running the reproducer")
    files = ",".join(
        json.dumps(str(path), ensure_ascii=False)
        for path in sorted(folder.iterdir())
        if path.suffix not in (".md", ".txt")
    )
    more = [
        f"only=[{{nodes:{target.cell.nodes},procs_per_node:{target.cell.procs_per_node}}}]",
        "ds_config=[]",
        "cells=[]",
    ]
    more += ["command=python train.py", f"command.files=[{files}]", "command.repeats=0", "timing.enabled=false"]
    more += [f"command.silence={trials.request.settings.timeouts.start}"]
    stamp = "".join((folder / name).read_text(encoding="utf-8") for name in ("train.py", "ds_config.json"))
    (trial,) = trials.run([(f"{NAME} {digest(stamp)[:4]}", trials.command(*ends, *more, without=_NOT_FOR_A_COMMAND))])
    if trial.verdict is None:
        return Reproducer(False, f"it could not be run. {trial.problem}")
    evidence, cell = Collector(trial.run).evidence(), trial.verdict.cells[0].id
    attempts = {role: evidence.of(stack.name, cell)[-1] for role, stack in _stacks(target).items()}
    printed = {role: _printed(trial.run, attempt) for role, attempt in attempts.items()}
    if not _fails_alike(target, attempts["bad"]):
        return Reproducer(False, f"on the bad stack it {_ending(attempts['bad'])}", printed)
    if "good" in attempts and attempts["good"].status != "ok":
        return Reproducer(False, f"on the good stack it {_ending(attempts['good'])}", printed)
    return Reproducer(True, printed=printed)


def _fails_alike(target: TargetFinding, attempt: Attempt) -> bool:
    finding = target.finding
    if finding.signal == "crash":
        return attempt.status == "crash" and (finding.signature or "")[:60] in findings.signature(attempt.traceback)
    if finding.signal == "hang":
        return attempt.status == "hang"
    return attempt.status == "crash" and any(check.is_seen_in(attempt.traceback) for check in checks.of(target))


def _ending(attempt: Attempt) -> str:
    return "passes" if attempt.status == "ok" else f"ends as {attempt.status}: {attempt.summary}"


def _printed(run: RunFolder, attempt: Attempt) -> str:
    log = phase_folder(run.path / attempt.folder, 2) / "rank-0.log"
    lines = read_tail(log, 20_000).splitlines() if log.exists() else []
    return "\n".join(line for line in lines if line.startswith(("step ", _MARK, "OK: ")))
