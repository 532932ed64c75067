"""Combinations that cannot work, or that mean nothing, on any stack."""

from __future__ import annotations

from runner.plan.axes import Axes
from runner.prose import listing


def why_not(axes: Axes, procs_per_node: int) -> str | None:
    stage, offload, hpz, nodes = axes["zero_stage"], axes["offload"], int(axes["hpz"]), int(axes["nodes"])
    ranks = nodes * procs_per_node
    if hpz > 1 and stage != 3:
        return f"hpz={hpz} does nothing at zero_stage={stage}. hpZ needs stage 3."
    if ranks % hpz:
        divisors = listing((size for size in range(1, ranks + 1) if ranks % size == 0), "or")
        return (
            f"matrix.hpz={hpz} does not divide the {ranks} ranks of nodes={nodes} x procs_per_node={procs_per_node}. "
            f"Use {divisors}."
        )
    if offload in ("param", "all") and stage != 3:
        return f"offload={offload} moves parameters, which zero_stage={stage} does not shard. It needs stage 3."
    if offload != "none" and stage == 0:
        return f"offload={offload} does nothing at zero_stage=0. It needs stage 1 or higher."
    if axes["quantize"] != "none" and stage != 3:
        return f"quantize={axes['quantize']} needs zero_stage=3."
    return None
