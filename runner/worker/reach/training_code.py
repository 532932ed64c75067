"""Which files of each library are its training code. A path is relative to the folder that holds the package."""

from __future__ import annotations

import functools
import re
from importlib.util import find_spec
from pathlib import Path

# By package, how the paths of those files begin.
_TRAINING_CODE = {
    "deepspeed": r"__init__|runtime/|checkpoint/|comm/|moe/|sequence/|compile/|utils/|linear/|ops/(adam|lion|lamb)"
    r"|module_inject/(auto_|autotp|layers|tp_)",
    "accelerate": r"(accelerator|checkpointing|data_loader|local_sgd|optimizer|parallelism_config|scheduler|state)\.py"
    r"|utils/(dataclasses|deepspeed|fsdp_utils|operations|other|random)\.py",
    "peft": r"",
    "transformers": r"trainer|training_args\.py|optimization|modeling_(utils|layers)|core_model_loading|masking_utils"
    r"|loss/loss_utils|data/data_collator|distributed/|integrations/(deepspeed|fsdp|tensor_parallel|peft|moe|sdpa)",
    "trl": r"trainer/(sft_|dpo_|base_|utils)|models/utils|data_utils",
}


@functools.cache
def _package_folders() -> dict[str, str]:
    """It imports none of them."""
    specs = {package: find_spec(package) for package in _TRAINING_CODE}
    return {package: f"{Path(spec.origin).parent}/" for package, spec in specs.items() if spec and spec.origin}


@functools.cache
def relative_path(file: str) -> str | None:
    """Such as `deepspeed/runtime/engine.py`. None for a file that is not training code."""
    for package, folder in _package_folders().items():
        if file.startswith(folder) and re.match(_TRAINING_CODE[package], file.removeprefix(folder)):
            return f"{package}/{file.removeprefix(folder)}"
    return None


def files() -> dict[str, Path]:
    """All of it that is installed, by relative path."""
    every_file = [file for folder in _package_folders().values() for file in sorted(Path(folder).rglob("*.py"))]
    return {path: file for file in every_file if (path := relative_path(str(file)))}
