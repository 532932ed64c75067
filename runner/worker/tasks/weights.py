"""The task that prepares a model's checkpoint, and stores the facts of it that the other tasks go by."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

from ...protocol.input_facts import input_files, write_facts
from ...protocol.task_specs import WeightsSpec
from ..context import Context
from ..errors import unusable_if_it_fails
from ..inputs.rows import file_digest
from ..models import from_config, pretrained, remote_code


def run(context: Context, fields: dict[str, Any]) -> None:
    """Fills the spec's folder. Raises `UnusableError` for a model that the cells cannot train."""
    spec = WeightsSpec(**fields)
    folder = Path(spec.folder)
    if folder.exists():  # an earlier attempt may have left links, through which saving would overwrite the source
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    auto_map = {}
    if spec.source and spec.trust_remote_code:
        with unusable_if_it_fails("its own code cannot be imported"):
            auto_map = remote_code.adopt(Path(spec.source), folder)
    if spec.config:
        facts = from_config.prepare(spec, folder, context)
    else:
        facts = pretrained.prepare(spec, Path(str(spec.source)), folder)
    config = json.loads((folder / "config.json").read_bytes())
    if auto_map and "auto_map" not in config:  # a user's command finds the code by it
        (folder / "config.json").write_text(json.dumps(config | {"auto_map": auto_map}, indent=1), encoding="utf-8")
    write_facts(
        folder,
        **facts,
        model_type=config["model_type"],
        auto_map=auto_map,
        digest=file_digest(input_files(folder)),
        has_tokenizer=any(path.name.startswith(("tokenizer", "vocab")) for path in folder.iterdir()),
    )
