"""Trains a built-in model. Only trained weights show some faults: lost ones give the loss of random ones."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ..context import Context
from ..protocol import Weights, write_facts
from ..refusals import UnusableError
from . import corpus
from .rows import file_digest, fill_rows

_ROWS, _LENGTH, _PEAK_LR = 8, 64, 6e-3


def run(context: Context, fields: dict[str, Any]) -> None:
    spec = Weights(**fields)
    folder = Path(spec.folder)
    torch.manual_seed(spec.seed)
    try:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**spec.config))
    except (ValueError, TypeError) as error:
        raise UnusableError(f"transformers cannot build it ({str(error)[:200]}). Mend the model's file.") from error
    loss = _pretrain(model.to(context.device), spec, context)
    model.save_pretrained(folder)
    # What transformers saves is spelt for its own version, and older ones misread it. The plain keys suit all.
    plain = {**spec.config, "architectures": [type(model).__name__]}
    (folder / "config.json").write_text(json.dumps(plain, indent=1), encoding="utf-8")
    (folder / "generation_config.json").unlink(missing_ok=True)
    write_facts(
        folder,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        digest=file_digest(sorted([*folder.glob("*.safetensors"), folder / "config.json"])),
        trained_to_loss=loss,
    )


def _pretrain(model: Any, spec: Weights, context: Context) -> float:
    rows = fill_rows(corpus.documents(f"pretrain {spec.seed}", shifted=False), spec.steps * _ROWS, _LENGTH)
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
    return float(loss.item())
