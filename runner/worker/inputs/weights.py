"""Readies a checkpoint. A built-in model is trained first: weights that were lost give the loss of random ones."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from ...protocol.input_facts import FACTS_FILE, input_files, write_facts
from ...protocol.task_specs import WeightsSpec
from ..context import Context
from ..errors import UnusableError
from . import corpus
from .layouts import TokenSequence, even
from .rows import file_digest

# The last would undo greedy decoding.
_NOT_THE_MODEL = (".", "optimizer", "scheduler", "rng_state", "generation_config")
_ROWS, _LENGTH, _PEAK_LR = 8, 64, 6e-3


def run(context: Context, fields: dict[str, Any]) -> None:
    spec = WeightsSpec(**fields)
    folder = Path(spec.folder)
    if spec.source:
        _link(Path(spec.source), folder)
    else:
        _train(spec, folder, context)
    try:
        config = AutoConfig.from_pretrained(folder)
        if not spec.for_a_command:
            _require_a_causal_lm(config)
        with torch.device("meta"):
            outline = AutoModelForCausalLM.from_config(config)
    except (ValueError, OSError) as error:
        raise UnusableError(f"it is no causal language model that transformers knows ({str(error)[:200]}).") from error
    write_facts(
        folder,
        parameters=sum(parameter.numel() for parameter in outline.parameters()),
        shape=_shape(outline),
        left_out=_parts_left_out(config, outline),
        digest=file_digest(input_files(folder)),
        has_tokenizer=any(path.name.startswith(("tokenizer", "vocab")) for path in folder.iterdir()),
    )


def _require_a_causal_lm(config: Any) -> None:
    """transformers builds one from these too: of an encoder, or of the decoder alone."""
    is_an_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_an_encoder or getattr(config, "is_encoder_decoder", False):
        raise UnusableError(
            f"a {config.model_type} model with this config is no causal language model, and the built-in cells train "
            "no other kind. Qualify it with your own script, as command=."
        )


def _parts_left_out(config: Any, model: Any) -> list[str]:
    """Of some models with several parts, AutoModelForCausalLM builds only the one for text."""
    parts = [name for name, value in vars(config).items() if hasattr(value, "model_type") and name != "text_config"]
    return [name.removesuffix("_config") for name in parts if type(model.config) is not type(config)]


def _shape(model: Any) -> dict[str, int]:
    """What a count of FLOPs needs, for a dense transformer. Looking up an embedding multiplies nothing."""
    config, named = model.config, dict(model.named_parameters(remove_duplicate=False))
    layers, heads, width = (
        getattr(config, key, 0) for key in ("num_hidden_layers", "num_attention_heads", "hidden_size")
    )
    if not (layers and heads and width) or any("expert" in name for name in named):
        return {}
    looked_up = sum(one.weight.numel() for one in model.modules() if isinstance(one, torch.nn.Embedding))
    return {
        "multiplied": sum(one.numel() for one in named.values()) - looked_up,
        "layers": layers,
        "attention_width": heads * (getattr(config, "head_dim", None) or width // heads),
    }


def _link(source: Path, folder: Path) -> None:
    """Real weights are too large to copy into each run."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if path.is_file() and path.name != FACTS_FILE and not path.name.startswith(_NOT_THE_MODEL):
            (folder / path.name).unlink(missing_ok=True)
            (folder / path.name).symlink_to(path)


def _train(spec: WeightsSpec, folder: Path, context: Context) -> None:
    torch.manual_seed(spec.seed)
    try:
        config = AutoConfig.for_model(**spec.config)
        if not spec.for_a_command:
            _require_a_causal_lm(config)
        model = AutoModelForCausalLM.from_config(config)
    except (ValueError, TypeError) as error:
        raise UnusableError(f"transformers cannot build it ({str(error)[:200]}). Mend the model's file.") from error
    _pretrain(model.to(context.device), spec, context)
    model.save_pretrained(folder)
    # What transformers saves is spelt for its own version, and older ones misread it. The plain keys suit all.
    plain = {**spec.config, "architectures": [type(model).__name__]}
    (folder / "config.json").write_text(json.dumps(plain, indent=1), encoding="utf-8")
    (folder / "generation_config.json").unlink(missing_ok=True)


def _pretrain(model: Any, spec: WeightsSpec, context: Context) -> None:
    documents = (TokenSequence(text.encode()) for text in corpus.documents(f"pretrain {spec.seed}", shifted=False))
    rows = even(documents, spec.steps * _ROWS, _LENGTH)["input_ids"]
    optimizer = torch.optim.AdamW(model.parameters(), lr=_PEAK_LR, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 10, 1.1 - step / spec.steps))
    model.train()
    for batch in rows.to(context.device).split(_ROWS):
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        context.recorder.alive()
