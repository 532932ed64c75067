"""Finds the model that a torch optimizer trains, whatever its class, and how it is distributed."""

from __future__ import annotations

import gc
from typing import Any

import torch

from ..context import Context
from ..state.fsdp_reader import FsdpReader
from ..state.reader import StateReader
from ..state.split_reader import SplitReader
from .recording import Training


def find_training(optimizer: Any, context: Context) -> Training:
    """Every rank must call it."""
    model = _model_of(optimizer)
    classes = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
    while type(model).__name__ in ("OptimizedModule", "DistributedDataParallel", "DataParallel"):
        model = next(model.children())
    if "FullyShardedDataParallel" in classes:
        return Training(FsdpReader(model, optimizer, context.device), {"engine": "FSDP"})
    state = StateReader(model, optimizer)
    if any(hasattr(parameter, "full_tensor") for parameter in model.parameters()):
        engine = "FSDP2" if "FSDPModule" in classes else "tensor parallelism"
        return Training(SplitReader(state, {}), {"engine": engine})
    return Training(state, {"engine": "DDP" if "DistributedDataParallel" in classes else "plain PyTorch"})


def _model_of(optimizer: Any) -> Any:
    """The outermost module that has the optimizer's parameters. Where it takes several, a container of them."""
    unplaced = {id(parameter): parameter for group in optimizer.param_groups for parameter in group["params"]}
    outermost = _outermost_modules()
    parts = []
    leftovers = []
    while unplaced:
        first = next(iter(unplaced))
        holders = [(module, held) for module, held in outermost if first in held]
        if not holders:
            leftovers.append(unplaced.pop(first))
            continue
        module, held = max(holders, key=lambda pair: (len(pair[1] & unplaced.keys()), len(list(pair[0].modules()))))
        parts.append(module)
        unplaced = {key: parameter for key, parameter in unplaced.items() if key not in held}
    if leftovers:
        parts.append(torch.nn.ParameterList(leftovers))
    return parts[0] if len(parts) == 1 else torch.nn.ModuleList(parts)


def _outermost_modules() -> list[tuple[Any, set[int]]]:
    """Each with the ids of its parameters. An optimizer does not know its model, so this asks the garbage collector."""
    modules = [item for item in gc.get_objects() if issubclass(type(item), torch.nn.Module)]
    modules = [module for module in modules if "_modules" in vars(module)]  # one may have failed to construct
    children = {id(child) for module in modules for child in module.children()}
    return [(module, set(map(id, module.parameters()))) for module in modules if id(module) not in children]
