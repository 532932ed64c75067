"""Runs the user's own job. Its phases prepare, train, read what was logged and saved, and may then resume."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

from ... import logs
from ...logs import to_records
from ...protocol import process_table, templates
from ...protocol.files import read_tail
from ...protocol.layout import phase_folder
from ...protocol.task_specs import COMMAND_PHASES, CommandSpec
from ..context import Context
from ..errors import CommandError, UnusableError
from ..runtime.rank import log_file
from . import accelerate_config, command_probes, process_logs, shell
from .command_metrics import Metrics
from .process_logs import ProcessLogs

_TRAINING, _RESUMING = COMMAND_PHASES
_POLL_S = 0.5
_QUIET_POLLS = 10
_TAIL_BYTES = 16_000
_OF_ONE_RANK = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_USE_AGENT_STORE")
# By chance, a script that does not destroy its process group dies so as Python exits. Its log shows if it got there.
_ABORTED_AT_EXIT = re.compile(r"terminate called without an active exception\s*(.*Aborted.*\s*)?$")
_UNCAUGHT = re.compile(r"\[rank\d+\]: Traceback \(most recent call last\)")  # as torch prints no other traceback
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# As torchrun and DeepSpeed's launcher tell of the first rank to end, and as torchrun tells of itself.
_RANK_KILLED = re.compile(
    r"Root Cause \(first observed failure\):[^=]*?exitcode\s*: -(1|2|9|15)\b|exits with return code = -(1|2|9|15)\b"
    r"|SignalException: Process \d+ got signal"
)


def run(context: Context, fields: dict[str, Any]) -> None:
    """Runs this rank's part of the current phase. Raises `CommandError` if the user's command fails."""
    spec = CommandSpec(**fields)
    values = _values(context, spec)
    if context.phase in COMMAND_PHASES:
        if spec.per == "rank" or context.local_rank == 0:
            _train(context, spec, values)
    elif context.rank == 0 and context.phase < _TRAINING:
        _prepare(context, spec, values)
    elif context.rank == 0 and not spec.timed_steps:
        _read(context, spec, values)


def _values(context: Context, spec: CommandSpec) -> dict[str, str]:
    """The value of each placeholder. The filled-in files lie beside the logs and are kept; the job's output is not."""
    kept = context.scratch.parent
    of_this_rank = {
        "ds_config": kept / "ds_config.json",
        "config": kept / f"filled.{Path(spec.config or '').name}",
        "accelerate_config": kept / f"accelerate.node-{os.environ['GROUP_RANK']}.yaml",
        "output_dir": context.scratch / "output",
        "world_size": int(spec.values["nodes"]) * int(spec.values["procs_per_node"]),
        "rank": context.rank,
        "local_rank": os.environ["LOCAL_RANK"],
        "node_rank": os.environ["GROUP_RANK"],
        "master_addr": os.environ["MASTER_ADDR"],
        "master_port": os.environ["MASTER_PORT"],
        "model": Path(spec.weights or "").absolute(),
    }
    return spec.values | {name: str(value) for name, value in of_this_rank.items()}


def _prepare(context: Context, spec: CommandSpec, values: dict[str, str]) -> None:
    if not Path(spec.folder).is_dir():
        raise UnusableError(f"this node has no folder {spec.folder}. Name what the job needs in command.files=.")
    Path(values["output_dir"]).mkdir(parents=True, exist_ok=True)
    context.place_nvme(spec.ds_config)
    Path(values["ds_config"]).write_text(json.dumps(spec.ds_config, indent=1), encoding="utf-8")
    if spec.config:
        filled = templates.fill(Path(spec.config).read_text(encoding="utf-8"), values, templates.for_yaml_or_json)
        Path(values["config"]).write_text(filled, encoding="utf-8")
    if spec.prepare:
        with context.recorder.doing("running command.prepare"):
            _call(spec.prepare, values, context, spec, {})
    _metrics(context, spec, values).note_what_is_there()


def _train(context: Context, spec: CommandSpec, values: dict[str, str]) -> None:
    resumes = context.phase == _RESUMING
    if spec.accelerate_config:
        accelerate_config.write(spec.accelerate_config, values)
    variables = command_probes.variables(context, spec, resumes)
    earlier_logs = _metrics(context, spec, values).earlier_logs if spec.metrics and not resumes else None
    variables |= process_logs.variables(_process_log(context, context.rank), earlier_logs, os.environ)
    began = time.perf_counter()
    try:
        with context.recorder.doing("running command.resume" if resumes else "running the command"):
            _call(spec.resume if spec.resume and resumes else spec.run, values, context, spec, variables)
    finally:
        command_probes.collect(context, resumes)
    if not resumes:
        context.recorder.write("facts", command_seconds=time.perf_counter() - began)


def _metrics(context: Context, spec: CommandSpec, values: dict[str, str]) -> Metrics:
    output = Path(values["output_dir"])
    named = str(output / templates.fill(spec.metrics, values)) if spec.metrics else None
    options = logs.Options(spec.pattern, spec.series, "command.series", report_progress=context.recorder.alive)
    return Metrics(named, options, output, context.scratch)


def _process_log(context: Context, rank: int) -> Path:
    return context.scratch / f"processes-{rank}.jsonl"


def _call(template: str, values: dict[str, str], context: Context, spec: CommandSpec, added: dict[str, str]) -> None:
    """Runs one line of the user's, and raises `CommandError` if it or any of its Python programs fails."""
    as_a_rank = context.phase in COMMAND_PHASES and spec.per == "rank"
    variables = {name: value for name, value in os.environ.items() if as_a_rank or name not in _OF_ONE_RANK}
    variables |= added | {"PYTHONUNBUFFERED": "1"}
    line = templates.fill(template, values, templates.for_a_shell)
    log = log_file(phase_folder(context.scratch.parent, context.phase), context.rank)
    process = subprocess.Popen(shell.arguments(line), cwd=spec.folder, env=variables, stdin=subprocess.DEVNULL)
    was_stuck = _wait(process, log, [Path(values["output_dir"]), command_probes.folder(context)], context)
    output = read_tail(log, _TAIL_BYTES)
    raised = ProcessLogs([_process_log(context, context.rank)]).values("raised")
    at_exit = (was_stuck or _ABORTED_AT_EXIT.search(output)) and not raised and not _UNCAUGHT.search(output)
    if process.returncode in (-signal.SIGABRT, 128 + signal.SIGABRT) and at_exit:
        context.recorder.write("facts", aborted_at_exit=True)
    elif not shell.succeeded(line, process.returncode):
        raise _failure(process.returncode, output)
    elif raised:  # as behind `|| true`, or behind a pipe in a script of the user's
        message = f"the command exited with status 0, but one of its programs raised {raised[0]}"
        raise CommandError(message, output, from_outside=bool(_RANK_KILLED.search(output)))


def _wait(process: subprocess.Popen[bytes], log: Path, folders: list[Path], context: Context) -> bool:
    """Waits for the command, and says whether it had to be aborted as it exited.

    It counts as alive for as long as it prints, or writes to one of the folders.
    """
    last_change = None
    quiet_polls = 0
    was_stuck = False
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_S)
            return was_stuck
        change = _last_change(log, folders)
        if change != last_change:
            last_change = change
            quiet_polls = 0
            context.recorder.alive()
            continue
        quiet_polls += 1
        if quiet_polls % _QUIET_POLLS == 0:
            was_stuck |= _abort_if_stuck_at_exit(process.pid)


def _abort_if_stuck_at_exit(command: int) -> bool:
    """Aborts a Python that is stuck as it exits, and says whether there was one.

    Where an older Python aborts, a recent one can wait for ever for a lock that a parked thread holds.
    """
    stuck = list(filter(process_table.has_a_parked_torch_thread, process_table.descendants(command)))
    for pid in stuck:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGABRT)
    return bool(stuck)


def _last_change(log: Path, folders: list[Path]) -> int:
    try:
        return max(
            path.stat().st_mtime_ns for path in (log, *(path for folder in folders for path in folder.glob("*")))
        )
    except OSError:  # a checkpoint that was renamed meanwhile
        return 0


def _failure(status: int, output: str) -> CommandError:
    lines = [re.sub(r"^\[rank\d+\]: ?", "", line).rstrip() for line in output.splitlines()]
    # A launcher's own error follows that of the rank, and says less.
    raised = [number for number, line in enumerate(lines) if re.match(r"\s*[\w.]+(Error|Exception): ", line)]
    of_the_script = [number for number in raised if not re.search("(ChildFailed|CalledProcess)Error", lines[number])]
    if raised:
        cause = _message_from(lines[(of_the_script or raised)[-1] :])
    else:
        cause = next((line.strip() for line in reversed(lines) if line), "it printed nothing")
    killed = any(status in (-number, 128 + number) for number in _FROM_OUTSIDE) or bool(_RANK_KILLED.search(output))
    return CommandError(f"the command exited with status {status}: {cause}", output, killed)


def _message_from(lines: list[str]) -> str:
    """An exception's message, from its first line on. pydantic names the faulty fields in the lines after it."""
    errors = re.search(r"\b(\d+) validation errors? for ", lines[0])
    length = 1 + 3 * int(errors[1]) if errors else 1
    details = [line.partition(" [type=")[0].strip() for line in lines[:length] if "For further information" not in line]
    return " ".join(details)


def _read(context: Context, spec: CommandSpec, values: dict[str, str]) -> None:
    trained = phase_folder(context.scratch.parent, _TRAINING)
    processes = ProcessLogs([_process_log(context, rank) for rank in range(int(values["world_size"]))])
    context.recorder.write(
        "facts", inputs="the command's own", logged=True, precision=spec.precision, **processes.facts()
    )
    command_probes.record_saved_files(context, Path(values["output_dir"]), _TRAINING)
    printed = sorted(trained.glob("rank-*[0-9].log"), key=lambda path: (len(path.name), path.name))
    try:
        log = _metrics(context, spec, values).read(printed, processes)
    except logs.LogError as error:
        context.recorder.write("facts", no_metrics=str(error).replace(f"{context.scratch}/", "").rstrip("."))
        return
    to_records.write(log, context.recorder)
