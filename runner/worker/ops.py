"""Compiles one of DeepSpeed's ops for a stack, before any cell's clock starts."""

from __future__ import annotations

from typing import Any

from .context import Context
from .versions import changes, support


def run(context: Context, spec: dict[str, Any]) -> None:
    changes.apply(context.device)
    support.op_builder(spec["builder"]).load()
