"""Writes the token rows of a run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from ..context import Context
from ..protocol import Batches, write_facts
from . import corpus
from .rows import ROWS_FILE, file_digest, fill_rows


def run(context: Context, fields: dict[str, Any]) -> None:
    spec = Batches(**fields)
    columns: dict[str, Any] = {}
    for split, count in (("train", spec.train_rows), ("eval", spec.eval_rows)):
        tokens = fill_rows(corpus.documents(f"{split} {spec.seed}", shifted=True), count, spec.seq_len)
        columns |= {f"{split}.input_ids": tokens, f"{split}.labels": tokens.clone()}
    path = Path(spec.folder) / ROWS_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(columns, path)
    write_facts(path.parent, digest=file_digest([path]))
