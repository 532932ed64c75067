"""Changes that a healthy release could make. They round differently, and must raise no alarm."""

from __future__ import annotations

from typing import Any

import torch

from injected_faults.hooks import at_import


@at_import
def attention_without_the_fused_kernel() -> None:
    torch.backends.cuda.enable_flash_sdp(False)  # which the CPU obeys too


@at_import
def linear_layers_summed_in_two_halves() -> None:
    linear = torch.nn.functional.linear

    def in_two_halves(inputs: Any, weight: Any, bias: Any = None) -> Any:
        half = inputs.shape[-1] // 2
        return linear(inputs[..., :half], weight[:, :half], bias) + linear(inputs[..., half:], weight[:, half:])

    torch.nn.functional.linear = in_two_halves


@at_import
def activation_written_out() -> None:
    torch.nn.functional.silu = lambda inputs, inplace=False: inputs * inputs.sigmoid()
