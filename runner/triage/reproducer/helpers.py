"""The few modules of the worker that a reproducer takes along, such as the cell's loop pattern."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from runner.protocol import peft_methods
from runner.protocol.loops import LOOPS, LoopPattern

_WORKER = Path(__file__).parents[2] / "worker"
_FOLDER = "helpers"


def has_hooks(loop: str) -> bool:
    """Whether the loop is a class that a script can take along. The others are about the data."""
    return LOOPS[loop].hooks != LoopPattern.hooks


def files(spec: dict[str, Any]) -> dict[str, str]:
    """By its path in the reproducer's folder, the text of each that the cell with this spec needs."""
    sources = _imported(spec)
    if any(source.startswith("loops/") for source in sources):
        sources.append("loops/base")
    if spec["trl"]:
        sources.append("inputs/layouts")
    return {
        f"{_FOLDER}/{Path(source).name}.py": (_WORKER / f"{source}.py").read_text(encoding="utf-8")
        for source in sources
    }


def for_the_template(spec: dict[str, Any], facts: dict[str, Any]) -> dict[str, Any]:
    """How the script imports and uses them."""
    loop = LOOPS[spec["loop"]]
    peft_config = None
    if spec["adapter"] != "none":
        peft_config = peft_methods.config_of(spec["adapter"], spec["defaults"], spec["peft_options"])
        if facts["task"] == "causal_lm":
            peft_config["task_type"] = "CAUSAL_LM"
    return {
        "helpers": sorted(Path(source).name for source in _imported(spec)),
        "loop_class": loop.hooks if has_hooks(spec["loop"]) else None,
        "marks_the_last": loop.marks_the_last,
        "peft_config": peft_config,
        "keeps_constants": peft_methods.keeps_constants(spec["defaults"], spec["trl"]),
    }


def _imported(spec: dict[str, Any]) -> list[str]:
    sources = []
    if has_hooks(spec["loop"]):
        sources.append(f"loops/{LOOPS[spec['loop']].hooks.partition('.')[0]}")
    if spec["adapter"] != "none":
        sources.append("loops/adapter_weights")
    if spec["parallel"] == "pipeline":
        sources.append("loops/pipeline_layers")
    if spec["trl"]:
        sources.append("inputs/trl_rows")
    return sources
