"""Model FLOP utilisation, as the PaLM paper defines it: what a step must compute, over what the devices could."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from runner.plan.cells import Cell, Plan

# Dense TFLOP/s in half precision, from NVIDIA's data sheets. The first that matches a device's name counts.
_PEAK_TFLOPS = {
    r"\bB200\b": 2250,
    r"\bH[12]00 NVL": 835,
    r"\bH100 PCIe": 756,
    r"\bG?H[12]00\b": 989,
    r"\bL40S\b": 362,
    r"\bA100\b": 312,
    r"\bV100-SXM": 125,
    r"\bL4\b": 121,
}


def utilisation(
    cell: Cell, plan: Plan, shape: Mapping[str, float], hardware: Sequence[str], tokens_per_second: float
) -> float | None:
    """Computes the share of the devices' peak FLOP/s that a cell reached.

    Returns None if the peak is unknown, and for an adapter or a mixture of experts, whose work does not follow from
    the number of parameters.
    """
    peak_tflops = plan.peak_tflops
    if not peak_tflops and len(hardware) == 1 and cell.axes["precision"] != "fp32":
        peak_tflops = _peak_tflops(hardware[0])
    if not peak_tflops or not shape or cell.axes["adapter"] != "none":
        return None
    flops_per_token = 6 * shape["multiplied"] + 12 * shape["layers"] * shape["attention_width"] * plan.seq_len
    return flops_per_token * tokens_per_second / (cell.ranks * peak_tflops * 1e12)


def _peak_tflops(device_name: str) -> float | None:
    if "MIG" in device_name:  # only a part of the GPU
        return None
    for pattern, peak in _PEAK_TFLOPS.items():
        if re.search(pattern, device_name):
            return peak
    return None
