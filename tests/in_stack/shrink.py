"""Shrinks each config of a JSON file, and writes beside it what the original and the small model are made of."""

import json
import re
import sys
from pathlib import Path

import torch

from runner.worker.models import configs
from runner.worker.objectives import choice
from runner.worker.shrink import default_configs, small_model


def made_of(config, objective):
    with torch.device("meta"):
        model = objective.auto_class(config.model_type).from_config(config)
    model.tie_weights()
    named = list(model.named_parameters(remove_duplicate=False))
    return {
        "config": config.to_dict(),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "tensors": sorted({re.sub(r"\.\d+", "", name) for name, _ in named}),
        "classes": sorted({type(module).__name__ for module in model.modules()}),
        "is_tied": len({id(parameter) for _, parameter in named}) < len(named),
    }


file = Path(sys.argv[1])
results = {}
for name, (keys, ranks) in json.loads(file.read_text()).items():
    original = configs.from_keys(default_configs.completed(keys))
    task, objective = choice.choose(original, "auto")
    small = small_model.config_like(original, objective, ranks, seq_len=32)
    results[name] = {"task": task, "original": made_of(original, objective), "small": made_of(small, objective)}
file.with_name("shrunk.json").write_text(json.dumps(results, default=str))
