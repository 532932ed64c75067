"""How large a model is, and how much of it each device holds, worked out without torch."""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from runner.plan.axes import OFFLOADS_OPTIMIZER, OFFLOADS_PARAMETERS
from runner.plan.cells import Cell
from runner.plan.models import Model

GIB = 2**30
_SHRUNK_PARAMETERS = 1e6  # most have fewer
_MOST_BYTES_A_STORED_WEIGHT = 4
_SIZE_IN_NAME = re.compile(r"(?<![a-z0-9.])(?:(\d+)x)?(\d+(?:\.\d+)?)([mb])(?![a-z0-9])", re.IGNORECASE)


def parameter_count(model: Model, fetched: str | None = None) -> float | None:
    """Estimates the number of parameters. `fetched` is the folder that a hub model was downloaded to.

    It takes the number in the model's file, or else works it out from its config, the size of its files, or a name like
    Qwen2-7B.
    """
    if model.shrink:
        return _SHRUNK_PARAMETERS
    if model.parameters:
        return model.parameters
    folder = fetched or model.folder
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        config = json.loads(Path(folder, "config.json").read_bytes()) if folder else model.config
        return _decoder_parameters(config.get("text_config", config))
    if stored_bytes := sum(path.stat().st_size for path in Path(folder).glob("model*.safetensors")) if folder else 0:
        return stored_bytes / _MOST_BYTES_A_STORED_WEIGHT
    match = _SIZE_IN_NAME.search((model.source or "").rpartition("/")[2])
    if match is None:
        return None
    experts, number, unit = match.groups()
    return int(experts or 1) * float(number) * (1e6 if unit in "mM" else 1e9)


def hidden_size(model: Model) -> int | None:
    """Reads the model's hidden size from its config. Returns None if that is not available yet."""
    if model.shrink:
        return None
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return int(model.known_config()["hidden_size"])
    return None


def min_device_bytes(cell: Cell, count: float) -> float:
    """Computes the bytes of weights, gradients and optimizer state on one device, for `count` parameters.

    Activations and buffers need more on top of that.
    """
    axes = cell.axes
    weights, gradients, optimizer_state = _bytes_per_parameter(cell)
    if axes["parallel"] in ("fsdp2", "tp", "autotp"):
        return count * (weights + gradients + optimizer_state) / cell.ranks

    stage = int(axes["zero_stage"])
    hpz_copy = weights / int(axes["hpz"]) if axes["hpz"] != 1 else 0
    if axes["offload"] in OFFLOADS_OPTIMIZER:
        optimizer_state = 0
        if stage >= 2:
            gradients = 0
    if axes["offload"] in OFFLOADS_PARAMETERS:
        weights = 0
    elif axes["scenario"] == "two_models":
        weights *= 2

    if stage >= 1:
        optimizer_state /= cell.ranks
    if stage >= 2:
        gradients /= cell.ranks
    if stage >= 3:
        weights /= cell.ranks
    return count * (hpz_copy + sum((optimizer_state, gradients, weights)))


def _bytes_per_parameter(cell: Cell) -> tuple[float, float, float]:
    """Returns the bytes of one parameter's weight, gradient and optimizer state, before sharding."""
    half_weights = cell.axes["precision"] != "fp32" and not cell.autocast
    if cell.axes["adapter"] == "qlora":
        weight = 0.5
    elif half_weights:
        weight = 2.0
    else:
        weight = 4.0
    if cell.axes["adapter"] != "none" or not cell.scenario.trains:
        return weight, 0, 0
    optimizer_state = 4 if cell.axes["optimizer"] == "sgd" else 8
    if half_weights:
        optimizer_state += 4  # the fp32 master weight
    return weight, weight, optimizer_state


def _decoder_parameters(config: dict[str, Any]) -> float:
    like_gpt2 = "n_embd" in config  # others are taken to be like Llama, with a gated MLP and untied embeddings
    width = config["n_embd" if like_gpt2 else "hidden_size"]
    layers = config["n_layer" if like_gpt2 else "num_hidden_layers"]

    heads = config.get("num_attention_heads") or 1
    key_value_heads = config.get("num_key_value_heads") or heads
    head_size = config.get("head_dim") or width // heads
    attention = 2 * width * head_size * (heads + key_value_heads)

    experts = config.get("num_local_experts") or config.get("num_experts") or config.get("n_routed_experts") or 1
    mlp_width = config.get("moe_intermediate_size") or config.get("intermediate_size") or 4 * width
    mlp_matrices = 2 if like_gpt2 else 3
    mlp = experts * mlp_matrices * width * mlp_width

    embedding_matrices = 1 if config.get("tie_word_embeddings", like_gpt2) else 2
    embeddings = config["vocab_size"] * width * embedding_matrices
    return float(embeddings + layers * (attention + mlp))
