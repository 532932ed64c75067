"""The reference's own DPO loss, as the paper by Rafailov and others defines it."""

from __future__ import annotations

from typing import Any

import torch

from ..inputs.layouts import IGNORED, Columns
from ..inputs.trl_rows import IMAGE

_BETA = 0.1  # TRL's default


def dpo(model: Any, untrained: Any, inputs: Columns, dtype: Any) -> Any:
    """The mean over the pairs. `untrained` is the model as it was loaded."""
    with torch.no_grad():
        usual_lead = _lead_of_the_chosen(untrained, inputs, dtype)
    return -torch.nn.functional.logsigmoid(_BETA * (_lead_of_the_chosen(model, inputs, dtype) - usual_lead)).mean()


def _lead_of_the_chosen(model: Any, inputs: Columns, dtype: Any) -> Any:
    """For each pair, how much likelier its chosen answer is than its rejected one, as a logarithm."""
    image = {IMAGE: inputs[IMAGE]} if IMAGE in inputs else {}
    sums = []
    for prefix in ("", "rejected_"):
        text = {name: inputs[prefix + name] for name in ("input_ids", "attention_mask")}
        logits = model(**text, **image).logits
        losses = torch.nn.functional.cross_entropy(
            logits[:, :-1].to(dtype).transpose(1, 2),
            inputs[f"{prefix}labels"][:, 1:],
            ignore_index=IGNORED,
            reduction="none",
        )
        sums.append(-losses.sum(dim=1))
    return sums[0] - sums[1]
