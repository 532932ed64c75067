"""What a small model shows when it is run in plain PyTorch, and its cells must allow for."""

from __future__ import annotations

from typing import Any

import torch

from ..errors import UnusableError
from ..inputs import format_search
from ..inputs.layouts import TokenSequence
from ..inputs.row_format import as_batch
from ..objectives.base import Objective

_ROWS = 4


def require_repeatable(model: Any, objective: Objective, length: int) -> None:
    """Raises `UnusableError` for a model that draws random numbers even with its dropout off."""
    batch = _batch(objective, length)
    with torch.no_grad():
        if not torch.equal(model(**batch).logits, model(**batch).logits):
            raise UnusableError(
                "its forward pass is random even with dropout off, so no reference can match it. Qualify it with your "
                "own script, as command=."
            )


def has_unused_parameters(model: Any, objective: Objective, length: int) -> bool:
    """Whether a step leaves a parameter without a gradient. DDP must be told so."""
    model(**_batch(objective, length)).loss.backward()
    unused = any(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    model.zero_grad()
    return unused


def keeps_packed_documents_apart(model: Any, objective: Objective, length: int) -> bool:
    """Whether a restart of the positions hides the earlier document. In a recurrent layer, it does not."""
    if "packed" not in objective.layouts:
        return False
    half = length // 2
    try:
        logits = []
        for first_token in (65, 66):
            documents = iter([TokenSequence([first_token] * half), TokenSequence([67] * length)])
            logits.append(model(**objective.lay_out("packed", documents, 1, length)).logits[:, half:])
    except Exception:  # a model refuses positions with any kind of error
        return False
    return bool(torch.allclose(*logits, atol=1e-5))


def _batch(objective: Objective, length: int) -> dict[str, Any]:
    return as_batch(format_search.example(objective, _ROWS, length, "traits"), torch.float32)
