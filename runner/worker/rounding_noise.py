"""Makes a layer's output round differently, as another kernel would. Exact repeats of a job would show no noise.

The outputs are moved and not the weights, so that the noise has the precision that the layer computes in, also under
autocast and with sharded or quantised weights.
"""

from __future__ import annotations

from typing import Any

import torch

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes
# Kernels add up in fp32. A half-precision result is rounded once, and one in fp32 has the errors of the whole sum.
_UNITS_IN_THE_LAST_PLACE = {2: 1, 4: 16, 8: 16}
_ODD_MULTIPLIER = 0x2545F491
_ELEMENTS_AT_ONCE = 1 << 24


def add(output: Any, seed: int) -> Any:
    """A copy in which one value in four has moved by a rounding error. Gradients pass through unchanged.

    The choice depends on the value alone, so a pass that is recomputed gives the same, and no random state is used.
    """
    if output.element_size() not in _INTEGERS:
        return output
    noisy = output.clone()
    if noisy.is_contiguous():
        for values in noisy.data.view(-1).split(_ELEMENTS_AT_ONCE):
            _move(values, seed)
    else:
        _move(noisy.data, seed)
    return noisy


def add_to_layers(model: Any, seed: int, of_any_class: bool = False) -> None:
    """Has every linear layer and layer norm of a model round differently, or every module that has weights."""

    def add_to_output(layer: Any, arguments: Any, output: Any) -> Any:
        return add(output, seed) if isinstance(output, torch.Tensor) else output

    for module in model.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.LayerNorm) or (of_any_class and module._parameters):
            module.register_forward_hook(add_to_output)


def _move(values: Any, seed: int) -> None:
    bits = values.view(_INTEGERS[values.element_size()])
    mixed = (bits.int() + 7919 * seed) * _ODD_MULTIPLIER
    draw = ((mixed ^ (mixed >> 15)) * _ODD_MULTIPLIER >> 24) & 7
    direction = (draw == 0).to(bits.dtype) - (draw == 1).to(bits.dtype)
    moved = (bits + direction * _UNITS_IN_THE_LAST_PLACE[values.element_size()]).view(values.dtype)
    is_exact = (values == 0) | ~values.isfinite() | ~moved.isfinite()
    values.copy_(torch.where(is_exact, values, moved))
