"""Compares what a command really ran with what its cell asked for, and with what the baseline ran."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from runner.dsconfig import keys
from runner.formatting import count, listing
from runner.judge.findings import Subject
from runner.judge.probed import records
from runner.judge.verdict import Finding
from runner.plan.cells import Cell
from runner.store.attempt import Attempt

Setup = dict[str, Any]  # as worker/attach/what_ran.py records it
_JUDGED = {
    "engine": "engine",
    "zero_stage": "ZeRO stage",
    "offload": "offload",
    "hpz": "hpZ size",
    "precision": "precision",
    "world_size": "world size",
}


def asked_by(cell: Cell, placeholders: Collection[str]) -> Setup:
    """What the cell's name promises of a command that has those placeholders."""
    asked: Setup = {}
    if "ds_config" in placeholders or "zero_stage" in placeholders:
        asked |= {"engine": "DeepSpeed", "zero_stage": cell.axes["zero_stage"]}
    if "ds_config" in placeholders:
        devices = {
            part: keys.get(cell.ds_config, f"zero_optimization.offload_{part}.device")
            for part in ("optimizer", "param")
        }
        asked["offload"] = [part for part, device in devices.items() if device in ("cpu", "nvme")]
        asked["hpz"] = cell.axes["hpz"]
    half = cell.axes["precision"]
    if half != "fp32" and (
        keys.get_explicit(cell.ds_config, f"{half}.enabled") or {half, "precision"} & set(placeholders)
    ):
        asked["precision"] = half
    if cell.nodes > 1:
        asked["world_size"] = cell.ranks
    return asked


def describe(ran: Setup) -> str:
    """As in "DeepSpeed at ZeRO stage 3, in bf16, on 2 ranks"."""
    engine = str(ran["engine"])
    if "zero_stage" in ran:
        options = [f"{part} offload" for part in ran["offload"]] + ([f"hpZ {ran['hpz']}"] if ran["hpz"] > 1 else [])
        engine += f" at ZeRO stage {ran['zero_stage']}" + (f" with {listing(options)}" if options else "")
    return f"{engine}, in {ran['precision']}, on {count(ran['world_size'], 'rank')}"


def changes(subject: Subject, baseline: Attempt, asked: Setup, asked_of_baseline: Setup) -> list[Finding]:
    """A difference between the stacks is in order only if the candidate has what its own config asks for."""
    ran = subject.attempt.facts["ran"]
    usual = baseline.facts["ran"]
    on_purpose = {key for key in asked if asked[key] != asked_of_baseline.get(key) or asked[key] == ran.get(key)}
    changed = [key for key in _JUDGED if ran.get(key) != usual.get(key) and key not in on_purpose]
    if not changed:
        return []
    deepspeed_is_off = usual["engine"] == "DeepSpeed" and "engine" in changed
    what = "DeepSpeed is off" if deepspeed_is_off else f"Its {_JUDGED[changed[0]]} changed"
    summary = f"{what}: it ran {describe(ran)}, where the baseline ran {describe(usual)}."
    return [subject.finding("setup", "setup", 1, summary)]


def other_length(subject: Subject, baseline: Attempt) -> list[Finding]:
    """For a job whose repeats all take the same number of steps."""
    steps = records.last_step(subject.attempt)
    usual = records.last_step(baseline)
    if steps == usual:
        return []
    summary = f"It took {count(steps, 'optimizer step')}, where the baseline took {usual}."
    return [subject.finding("setup", "steps", min(steps, usual) + 1, summary)]


def why_untested(probed: Attempt, asked: Setup) -> str | None:
    """A sentence, if the job did not run what the cell is named for."""
    ran = probed.facts["ran"]
    ignored = [key for key in _JUDGED if key in asked and ran.get(key) != asked[key]]
    if not ignored:
        return None
    cures = {
        "world_size": "Have it join the launched ranks, or give its launcher {{nodes}} and {{procs_per_node}}.",
        "precision": "Have the script turn that on, or set matrix.precision=fp32.",
    }
    cure = cures.get(
        ignored[0], "Have the script use the config that it is given. On the CPU, Trainer needs use_cpu=True."
    )
    wanted = asked[ignored[0]] or "none"
    wanted = listing(wanted) if isinstance(wanted, list) else wanted
    return f"The job ran {describe(ran)}, where the cell's {_JUDGED[ignored[0]]} is {wanted}. {cure}"
