"""How large a model is, and how much of it each device holds, worked out without torch."""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from runner.plan.cells import Cell
from runner.plan.models import Model

GIB = 2**30
_IN_A_NAME = re.compile(r"(?<![a-z0-9.])(?:(\d+)x)?(\d+(?:\.\d+)?)([mb])(?![a-z0-9])", re.IGNORECASE)


def parameters(model: Model, fetched: str | None = None) -> float | None:
    """As the model's file states it, or from its config, or else from a name such as Qwen2-7B."""
    if model.parameters:
        return model.parameters
    folder = fetched or model.folder
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        config = json.loads(Path(folder, "config.json").read_bytes()) if folder else model.config
        return _of_a_decoder(config.get("text_config", config))
    if named := _IN_A_NAME.search((model.source or "").rpartition("/")[2]):
        return int(named[1] or 1) * float(named[2]) * (1e6 if named[3] in "mM" else 1e9)
    return None


def hidden_size(model: Model) -> int | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        config = json.loads((model.folder / "config.json").read_bytes()) if model.folder else model.config
        return int(config["hidden_size"])
    return None


def least_device_bytes(cell: Cell, count: float) -> float:
    """Weights, gradients and optimizer state on one device. Activations and buffers come on top."""
    axes = cell.axes
    half = axes["precision"] != "fp32" and not cell.autocast
    weights = 0.5 if axes["adapter"] == "qlora" else 2.0 if half else 4.0
    trains_all = axes["adapter"] == "none" and cell.scenario.trains
    gradients = weights * trains_all
    state = ((4 if axes["optimizer"] == "sgd" else 8) + 4 * half) * trains_all
    if axes["parallel"] in ("fsdp2", "tp", "autotp"):
        return count * (weights + gradients + state) / cell.ranks

    stage, offload = int(axes["zero_stage"]), axes["offload"]
    if offload in ("optimizer", "all", "nvme"):
        state, gradients = 0, gradients * (stage < 2)
    second_shard = weights / int(axes["hpz"]) if axes["hpz"] != 1 else 0
    weights *= 0 if offload in ("param", "all", "nvme") else 2 if axes["scenario"] == "two_models" else 1
    parts = ((state, 1), (gradients, 2), (weights, 3))
    return count * (second_shard + sum(size / cell.ranks if stage >= first else size for size, first in parts))


def _of_a_decoder(config: dict[str, Any]) -> float:
    gated = "n_embd" not in config
    width = config["hidden_size" if gated else "n_embd"]
    layers = config["num_hidden_layers" if gated else "n_layer"]
    heads = config.get("num_attention_heads") or 1
    head = config.get("head_dim") or width // heads
    attention = 2 * width * head * (heads + (config.get("num_key_value_heads") or heads))
    experts = config.get("num_local_experts") or config.get("num_experts") or config.get("n_routed_experts") or 1
    inner = config.get("moe_intermediate_size") or config.get("intermediate_size") or 4 * width
    embeddings = config["vocab_size"] * width * (1 if config.get("tie_word_embeddings", not gated) else 2)
    return float(embeddings + layers * (attention + experts * (3 if gated else 2) * width * inner))
