"""How each value of `matrix.parallel` shares a batch among the ranks."""

from __future__ import annotations

PIPELINE_STAGES = 2
EXPERT_SHARDS = 2  # each rank holds half of the experts
ONE_REPLICA = ("tp", "autotp", "ulysses")  # every rank works on the same rows


def replicas(parallel: str, ranks: int) -> int:
    """How many copies of the model there are, each of which takes its own rows."""
    if parallel in ONE_REPLICA:
        return 1
    return max(1, ranks // PIPELINE_STAGES) if parallel == "pipeline" else ranks
