"""Model FLOP utilisation, as the PaLM paper defines it: what a step must compute, over what the devices could."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from runner.plan.cells import Cell, Plan

# Dense TFLOP/s in half precision, from NVIDIA's data sheets. The first that matches a device's name counts.
_PEAKS = {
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
    """None for an adapter or a mixture of experts, whose work the count of parameters does not tell."""
    peak = plan.peak_tflops or (_peak(hardware[0]) if len(hardware) == 1 and cell.axes["precision"] != "fp32" else None)
    if not peak or not shape or cell.axes["adapter"] != "none":
        return None
    per_token = 6 * shape["multiplied"] + 12 * shape["layers"] * shape["attention_width"] * plan.seq_len
    return per_token * tokens_per_second / (cell.ranks * peak * 1e12)


def _peak(hardware: str) -> float | None:
    whole = "MIG" not in hardware
    return next((peak for pattern, peak in _PEAKS.items() if whole and re.search(pattern, hardware)), None)
