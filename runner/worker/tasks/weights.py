"""The task that prepares a checkpoint: links a pretrained model's files, or builds and trains a built-in model.

A built-in model is trained first, so that a cell which fails to load the weights starts from a visibly higher loss.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from ...protocol.input_facts import FACTS_FILE, input_files, write_facts
from ...protocol.task_specs import WeightsSpec
from .. import objectives
from ..context import Context
from ..errors import UnusableError
from ..inputs import corpus
from ..inputs.layouts import TokenSequence
from ..inputs.rows import file_digest
from ..objectives.base import Objective

# Files whose names begin so are not linked. A generation config could turn greedy decoding off.
_NOT_THE_MODEL = (".", "optimizer", "scheduler", "rng_state", "generation_config")
_ROWS = 8  # in a batch
_LENGTH = 64
_PEAK_LR = 6e-3
_WIDEST_AT_PEAK_LR = 128  # a wider model would diverge, so its learning rate is lower in proportion


def run(context: Context, fields: dict[str, Any]) -> None:
    """Fills the spec's folder. Raises `UnusableError` for a model that the cells cannot train."""
    spec = WeightsSpec(**fields)
    objective = objectives.find(spec.objective)
    folder = Path(spec.folder)
    if spec.source:
        _link(Path(spec.source), folder)
    else:
        _build_and_train(spec, objective, folder, context)
    try:
        config = AutoConfig.from_pretrained(folder)
        if not spec.for_a_command:
            objective.check_config(config)
        with torch.device("meta"):
            meta_model = objective.auto_class.from_config(config)
    except (ValueError, OSError) as error:
        raise UnusableError(
            f"it is no {objective.description} that transformers knows ({str(error)[:200]})."
        ) from error
    write_facts(
        folder,
        parameters=sum(parameter.numel() for parameter in meta_model.parameters()),
        shape=_shape(meta_model),
        left_out=_parts_left_out(config, meta_model),
        digest=file_digest(input_files(folder)),
        has_tokenizer=any(path.name.startswith(("tokenizer", "vocab")) for path in folder.iterdir()),
    )


def _parts_left_out(config: Any, model: Any) -> list[str]:
    """The parts that were not built. For some models with several, the auto class builds only the one for text."""
    parts = [name for name, value in vars(config).items() if hasattr(value, "model_type") and name != "text_config"]
    return [name.removesuffix("_config") for name in parts if type(model.config) is not type(config)]


def _shape(model: Any) -> dict[str, int]:
    """The sizes that a count of FLOPs needs. Empty unless the model is a dense transformer."""
    config = model.config
    named = dict(model.named_parameters(remove_duplicate=False))
    layers, heads, width = (
        getattr(config, key, 0) for key in ("num_hidden_layers", "num_attention_heads", "hidden_size")
    )
    if not (layers and heads and width) or any("expert" in name for name in named):
        return {}
    embedding_size = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Embedding))
    return {
        "multiplied": sum(parameter.numel() for parameter in named.values()) - embedding_size,
        "layers": layers,
        "attention_width": heads * (getattr(config, "head_dim", None) or width // heads),
    }


def _link(source: Path, folder: Path) -> None:
    """Links the files, since real weights are too large to copy into each run."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if path.is_file() and path.name != FACTS_FILE and not path.name.startswith(_NOT_THE_MODEL):
            (folder / path.name).unlink(missing_ok=True)
            (folder / path.name).symlink_to(path)


def _build_and_train(spec: WeightsSpec, objective: Objective, folder: Path, context: Context) -> None:
    torch.manual_seed(spec.seed)
    try:
        config = AutoConfig.for_model(**spec.config)
        if not spec.for_a_command:
            objective.check_config(config)
        model = objective.auto_class.from_config(config)
    except (ValueError, TypeError) as error:
        raise UnusableError(f"transformers cannot build it ({str(error)[:200]}). Mend the model's file.") from error
    _pretrain(model.to(context.device), spec, objective, context)
    model.save_pretrained(folder)
    # What transformers saves is spelt for its own version, and older ones misread it. The plain keys suit all.
    plain = {**spec.config, "architectures": [type(model).__name__]}
    (folder / "config.json").write_text(json.dumps(plain, indent=1), encoding="utf-8")
    (folder / "generation_config.json").unlink(missing_ok=True)


def _pretrain(model: Any, spec: WeightsSpec, objective: Objective, context: Context) -> None:
    documents = (TokenSequence(text.encode()) for text in corpus.documents(f"pretrain {spec.seed}", shifted=False))
    columns = objective.lay_out("even", documents, spec.steps * _ROWS, _LENGTH)
    width = model.get_input_embeddings().weight.shape[-1]
    lr = _PEAK_LR * min(1.0, _WIDEST_AT_PEAK_LR / width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 10, 1.1 - step / spec.steps))
    model.train()
    for start in range(0, spec.steps * _ROWS, _ROWS):
        batch = {name: column[start : start + _ROWS].to(context.device) for name, column in columns.items()}
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        context.recorder.alive()
