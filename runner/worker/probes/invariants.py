"""What must hold of a trained model whatever the data. Each function names the tensors for which it does not."""

from __future__ import annotations

from typing import Any

import torch

from ..state.reader import StateReader

_TOO_FEW_TO_TELL = 8


def untied(state_reader: StateReader) -> list[str]:
    if not getattr(state_reader.model.config, "tie_word_embeddings", False):
        return []
    into, out_of = state_reader.model.get_input_embeddings().weight, state_reader.model.get_output_embeddings().weight
    if into is out_of:
        return []
    apart = (state_reader.live(into) != state_reader.live(out_of)).any()
    return [name for name, parameter in state_reader.parameters() if parameter is out_of and apart]


def lags_its_master(live: Any, master: Any) -> bool:
    """More than one unit in the last place apart, which no way of rounding explains."""
    kind = torch.finfo(live.dtype)
    master = master.to(live.device).double()
    return bool(((live.double() - master).abs() > kind.eps * master.abs().clamp(min=kind.tiny)).any())


def kept_in_half_precision(tensor: Any) -> bool:
    """Judged by the values, since state can be rounded and still be stored as fp32."""
    if torch.count_nonzero(tensor) < _TOO_FEW_TO_TELL:
        return False
    return any(torch.equal(tensor, tensor.to(half).to(tensor.dtype)) for half in (torch.bfloat16, torch.float16))
